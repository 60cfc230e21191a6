"""lora.c, which reads each token's adapter itself and so can be replayed."""

import torch
from torch import Tensor

from cpu_plugin.native import library
from cpu_plugin.native.compiler import TYPES
from cpu_plugin.replay.tape import unrecorded


def multiply(
    y: Tensor, x: Tensor, stack: Tensor, slots: Tensor, scale: float, adds: bool
) -> None:
    """y: [tokens, outputs]. x: [tokens, inputs]. stack: [slots, 1, outputs, inputs]."""
    x = x if x.stride(1) == 1 else x.contiguous()
    stack, slots = stack.contiguous(), slots.long().contiguous()
    num_slots, _, height, width = stack.shape
    fits = x.shape == (len(y), width) and slots.shape == (len(y),)
    if not fits or y.shape[1] > height or y.stride(1) != 1:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (y, x, stack, slots))
        raise ValueError(f"an adapter's tensors do not fit each other: {shapes}")
    fields = [  # as Adapters in lora.c
        *(*y.shape, width, num_slots),
        *(tensor.stride(0) for tensor in (y, x, stack)),
        *(TYPES[tensor.dtype] for tensor in (y, x, stack)),
    ]
    with unrecorded():
        sizes = torch.tensor(fields, dtype=torch.int64)
    pointers = (tensor.data_ptr() for tensor in (sizes, y, x, stack, slots))
    if library.load().apply_adapters(*pointers, scale, adds, torch.get_num_threads()):
        raise IndexError(f"an adapter's slot is not between -1 and {num_slots - 1}")
