"""Finds the runs of zeros that a broken download leaves in a file of the right size.

Zeros alone prove nothing, since pruning and merging write them too. But those follow
the model's rows, columns and layers, and a download's follow the file's bytes.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

# One short probe in each stride, on pages that are about to be read anyway.
_STRIDE, _PROBE = 2048, 32
_MOST_RUNS = 4
_NEIGHBOURS = 8
# A 2:4 sparse row is half alive. And no row is so dense that a zero is a surprise.
_LEAST_DENSITY, _MOST_DENSITY = 0.4, 0.9
_CHANCE = 1e-12
_IS_NO_WEIGHT = re.compile(r"bias|mask|idx")
_BLOCK = re.compile(r".*?\.\d+\.")


class HoleFinder:
    def __init__(self, rank: int = 0, num_ranks: int = 1) -> None:
        """Each rank probes its own share of the rows, as it reads only those."""
        self._rank, self._num_ranks = rank, num_ranks
        self._is_zero: dict[str, bool] = {}
        self._matrices: set[str] = set()

    def inspect(self, name: str, tensor: torch.Tensor) -> str | None:
        """Proof that this tensor has a hole."""
        if not (tensor.ndim and tensor.numel() and tensor.is_contiguous()):
            return None
        data = tensor.view(-1).view(torch.uint8)
        self._is_zero[name] = not (data[:_STRIDE].any() or data.any())
        if tensor.ndim == 1 or _IS_NO_WEIGHT.search(name):
            return None
        self._matrices.add(name)
        if self._is_zero[name]:
            return None
        row = tensor[0, 0].numel() if tensor.ndim > 3 else tensor.shape[-1]
        # A word of integers holds several weights, so its bytes count apart.
        size = tensor.element_size() if tensor.is_floating_point() else 1
        rows = data.view(tensor.numel() // row, -1, size)
        for start, end in self._zero_runs(data):
            if _tears_a_row(rows, -(-start // size), end // size):
                return f"{end - start} bytes of {name} are zero, from part-way in a row"
        return None

    @property
    def has_zero_matrix(self) -> bool:
        return any(self._is_zero[name] for name in self._matrices)

    def zero_tail(self, files: Mapping[str, Sequence[str]]) -> tuple[str, str] | None:
        """A file and the proof, given each file's tensors in their order there.

        Its tail takes norms with it, and is not made of whole layers.
        """
        blocks = defaultdict(list)
        for name, is_zero in self._is_zero.items():
            blocks[_block_of(name)].append(is_zero)
        norms = {n: z for n, z in self._is_zero.items() if "norm" in n and _block_of(n)}
        # In Gemma, a norm is zero until it is trained.
        trained = {_BLOCK.sub("", name) for name in norms if not norms[name]}
        for file, names in files.items():
            alive = [i for i, name in enumerate(names) if not self._is_zero.get(name)]
            tail = names[alive[-1] + 1 if alive else 0 :]
            if (
                any(
                    _BLOCK.sub("", name) in trained for name in tail if "weight" in name
                )
                and self._matrices.intersection(tail)
                and any(not all(blocks[b]) for b in map(_block_of, tail) if b)
            ):
                return file, f"it is all zero from {tail[0]} to its end"
        return None

    def _zero_runs(self, data: torch.Tensor) -> Iterator[tuple[int, int]]:
        """The longest few, in bytes."""
        count = len(data) // _STRIDE
        first = count * self._rank // self._num_ranks
        last = count * (self._rank + 1) // self._num_ranks
        strides = data[first * _STRIDE : last * _STRIDE].view(-1, _STRIDE)
        is_zero = strides[:, :_PROBE].amax(1) == 0
        if not is_zero.any():
            return
        steps = torch.nn.functional.pad(is_zero.cpu().char(), (1, 1)).diff()
        runs = (steps.nonzero().view(-1, 2) + first) * _STRIDE
        longest = runs.diff()[:, 0].argsort(descending=True)[:_MOST_RUNS]
        for low, high in runs[longest].tolist():
            if data[low : high - _STRIDE].any():
                continue
            before = data[max(low - _STRIDE, 0) : low].flip(0).nonzero()
            after = data[high - _STRIDE : high + _STRIDE].nonzero()
            # With nothing found, it goes on to the tensor's end or another rank's rows.
            start = low - int(before[0]) if len(before) else 0
            end = high - _STRIDE + int(after[0]) if len(after) else len(data)
            if end - start >= _STRIDE:
                yield start, end


def _tears_a_row(rows: torch.Tensor, start: int, end: int) -> bool:
    """Whether the zeros take a part of a row that is alive in all its neighbours.

    `rows` is [rows, elements, bytes], and `start` and `end` count elements.
    """
    width = rows.shape[1]
    first, last = start // width, (end - 1) // width
    above = rows[max(first - _NEIGHBOURS, 0) : first]
    alive = torch.cat([above, rows[last + 1 : last + 1 + _NEIGHBOURS]]).any(2).bool()
    alive = alive[alive.any(1)]
    if len(alive) < _NEIGHBOURS // 2:
        return False
    for row in {first, last}:
        part = alive[:, max(start - row * width, 0) : min(end - row * width, width)]
        density = min(float(part.float().mean(1).min()), _MOST_DENSITY)
        is_unlikely = (1 - density) ** part.shape[1] < _CHANCE
        if part.shape[1] < width and density >= _LEAST_DENSITY and is_unlikely:
            return True
    return False


def _block_of(name: str) -> str:
    found = _BLOCK.match(name)
    return found[0] if found else ""
