"""The shapes that send an operator to the AICPU although its dtype would not.

Each rule is from the file that it names, in CANN 9.1.0.
"""

import math

_VECTOR_BUFFER = 192 * 1024


def runs_on_ai_core(name, target, operands, scalars):
    if name.startswith("index_put"):
        return _puts(target, [x for x in operands if x.argument == "indices"])
    (index,) = (x for x in operands if x.argument == "index")
    dim = scalars["dim"] % len(target.shape)
    return (_gathers if name == "gather" else _scatters)(target, index, dim)


def _puts(target, indices):
    """aclnn_index_put_impl.cpp: a type with no atomic add gets only small writes."""
    if target.dtype not in ("u8", "i64"):
        return True
    count, tail = indices[-1].size, math.prod(target.shape[len(indices) :])
    if count > 100 or tail > 128:
        return False
    return tail > 100 or (tail <= 70 and target.size <= 5_400_000)


def _scatters(target, index, dim):
    """scatter_elements.cpp: a row must pass through the buffer in 50 pieces."""
    widened = target.itemsize + (4 if target.dtype in ("f16", "bf16") else 0)
    inner = (axis for axis in range(1, len(target.shape) - 1) if axis != dim)
    is_flat = all(target.shape[axis] == index.shape[axis] for axis in inner)
    return is_flat and target.shape[dim] <= 50 * (_VECTOR_BUFFER // 2 // widened)


def _gathers(target, index, dim):
    """gather_elements.cpp: many reads of a large tensor need rows that fit."""
    num_bytes = target.size * target.itemsize
    if num_bytes >= 2**31:
        return False
    row = target.shape[dim] * target.itemsize
    row += index.shape[dim] * (target.itemsize + index.itemsize)
    fits = dim == len(target.shape) - 1 and row < _VECTOR_BUFFER - 2048
    return fits or num_bytes <= 3000 * 1024 or index.size <= 2000


def copies_on_ai_core(target):
    """view_copy.cpp: its runs must be evenly spaced, or long and on few axes."""
    if target.contiguous:
        return True
    runs = [(1, 1)]
    for size, stride in reversed(list(zip(target.shape, target.strides, strict=True))):
        if size == 1:
            continue
        if stride == math.prod(runs[-1]):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif stride < runs[0][0]:
            return False
        else:
            runs.append((size, stride))
    return len(runs) <= 2 or (len(runs) <= 4 and runs[0][0] >= 32)
