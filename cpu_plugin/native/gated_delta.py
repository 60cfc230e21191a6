"""Calls gated_delta.c. C trusts the shapes, so they are checked here."""

from array import array
from dataclasses import dataclass

import torch

from cpu_plugin.native import library
from cpu_plugin.native.compiler import TYPES

MAX_TAPS = 8
MAX_HEAD_SIZE = 512
HEAD_SIZE_MULTIPLE = 16


@dataclass(frozen=True)
class Layer:
    taps: torch.Tensor
    """[channels, num_taps]"""
    a_log: torch.Tensor
    """[heads], as is dt_bias"""
    dt_bias: torch.Tensor
    beta_scale: float
    windows: torch.Tensor
    """[num_blocks, num_taps - 1, channels]"""
    states: torch.Tensor
    """[num_blocks, heads, value_size, key_size]"""


def objection(key_size: int, value_size: int, num_taps: int) -> str | None:
    if key_size % HEAD_SIZE_MULTIPLE or value_size % HEAD_SIZE_MULTIPLE:
        return f"needs heads that are multiples of {HEAD_SIZE_MULTIPLE}"
    if key_size > MAX_HEAD_SIZE or num_taps > MAX_TAPS:
        return f"takes up to {MAX_HEAD_SIZE} channels in a key, and {MAX_TAPS} taps"
    return library.why_unavailable()


def advance(
    layer: Layer,
    inputs: list[torch.Tensor],
    output: torch.Tensor,
    tokens: torch.Tensor,
    read: torch.Tensor | None,
    write: torch.Tensor | None,
) -> None:
    """The arguments are as in `attention.gated_delta`. With no `write`, the states
    are left as they were."""
    (num_blocks, heads, value_size, key_size), rows = layer.states.shape, len(output)
    (channels, num_taps), (count, length) = layer.taps.shape, tokens.shape
    key_heads = (channels - heads * value_size) // (2 * key_size)
    inputs = [x if x.stride(1) == 1 else x.contiguous() for x in inputs]
    tensors = (  # as Step in gated_delta.c, from here on
        *zip(inputs, ((rows, channels), (rows, heads), (rows, heads)), strict=True),
        (output, (rows, heads, value_size)),
        (layer.windows, (num_blocks, num_taps - 1, channels)),
        (layer.states, layer.states.shape),
        (layer.taps, (2 * key_heads * key_size + heads * value_size, num_taps)),
        (layer.a_log, (heads,)),
        (layer.dt_bias, (heads,)),
    )
    fields = array("q")
    for tensor, shape in tensors:
        fields.extend(_as_rows(tensor, shape))
    mixed = torch.empty(count * length, channels + 2 * heads, dtype=torch.float32)
    fields.extend((mixed.data_ptr(), _indices(tokens, count * length)))
    fields.extend(0 if ids is None else _indices(ids, count) for ids in (read, write))
    fields.extend((count, length, rows, num_blocks))
    fields.extend((key_heads, key_size, heads, value_size, num_taps))
    run, address = library.load().gated_delta, fields.buffer_info()[0]
    if not layer.taps.is_contiguous() or heads % key_heads:
        raise ValueError("the gated delta net's weights do not fit its state")
    if run(address, layer.beta_scale, torch.get_num_threads()):
        raise IndexError("a token is outside the batch, or a block outside the cache")


def _as_rows(tensor: torch.Tensor, shape: tuple[int, ...]) -> tuple[int, int, int]:
    strides, row_size = tensor.stride(), 1
    fits = tensor.shape == shape
    for size, stride in zip(shape[:0:-1], strides[:0:-1], strict=True):
        fits &= size == 1 or stride == row_size
        row_size *= size
    if not fits:
        raise ValueError(f"a {tuple(tensor.shape)} tensor is not rows of {shape}")
    return tensor.data_ptr(), strides[0], TYPES[tensor.dtype]


def _indices(ids: torch.Tensor, count: int) -> int:
    if ids.dtype != torch.int64 or ids.numel() != count or not ids.is_contiguous():
        raise ValueError(f"expected {count} int64 indices, end to end")
    return ids.data_ptr()
