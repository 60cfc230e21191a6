"""Moves each encoding's fields into the kernels' layout. No value is rounded."""

from collections.abc import Callable
from functools import partial

import torch

from platform_plugins.kernels.quantized.dequantize import FLOAT_TYPES
from platform_plugins.kernels.quantized.triton_gemm.layout import (
    PLAIN,
    WHOLE_ROW,
    Layout,
    Parts,
    pack,
)
from platform_plugins.kernels.quantized.weight import INT4, PackedWeight

# Unpacking takes about ten bytes for each weight, so it goes this many at a time.
_CHUNK_WEIGHTS = 2**24
_MIN_GROUP = 16
_SCALE_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def layout_of(weight: PackedWeight) -> Layout | None:
    """None for a weight that the kernels cannot read in place."""
    if weight.encoding in FLOAT_TYPES:
        return PLAIN
    if weight.scales is None:
        return _GGUF[weight.encoding.name][0] if weight.encoding.name in _GGUF else None
    per_channel = weight.scales.shape[-1] == 1
    group_size = WHOLE_ROW if per_channel else weight.group_size & -weight.group_size
    if group_size < _MIN_GROUP or weight.scales.dtype not in _SCALE_TYPES:
        return None
    bits = 4 if weight.encoding == INT4 else 8
    return Layout(
        bits,
        group_size=group_size,
        zero=2 ** (bits - 1),
        has_zeros=weight.zeros is not None,
        scale_bits=8 * weight.scales.itemsize,
        scales_are_bfloat16=weight.scales.dtype == torch.bfloat16,
    )


def repack(weight: PackedWeight, layout: Layout) -> torch.Tensor:
    """[num_experts or 1, a matrix's int32 words or plain floats]"""
    count, height = weight.num_experts or 1, weight.out_features
    if layout == PLAIN:
        return weight.data.reshape(count, -1).view(FLOAT_TYPES[weight.encoding])
    step = max(1, _CHUNK_WEIGHTS // weight.in_features)
    first = weight.expert(0) if weight.num_experts else weight
    one_row = pack(_take_apart(first.rows(slice(1)), layout), layout)
    sizes = [plane.numel() * height for plane in one_row]
    words = weight.data.new_empty(count, sum(sizes), dtype=torch.int32)
    for index in range(count):
        matrix = weight.expert(index) if weight.num_experts else weight
        for start in range(0, height, step):
            rows = slice(start, start + step)
            pieces = pack(_take_apart(matrix.rows(rows), layout), layout)
            for plane, piece in zip(words[index].split(sizes), pieces, strict=True):
                plane.view(len(piece), height, -1)[:, rows] = piece
    return words


def _take_apart(weight: PackedWeight, layout: Layout) -> Parts:
    if weight.scales is None:
        blocks = weight.data.unflatten(-1, (-1, weight.encoding.block_bytes))
        parts = _GGUF[weight.encoding.name][1](blocks)
        details = None if parts.details is None else parts.details.flatten(1)
        return Parts(parts.integers.flatten(1), parts.scales.flatten(1), details)
    scales, zeros = weight.scales, weight.zeros
    if layout.scale_bits == 32:
        scales = scales.view(torch.int32)
    else:
        scales = scales.view(torch.int16).int() & 0xFFFF
        if zeros is not None:
            scales, zeros = scales | zeros.int() << 16, None
    # A group of 96 becomes three of 32.
    repeats = max(1, weight.group_size // layout.group_size)
    return Parts(
        _unpack(weight.data, layout.low_bits, 1),
        scales.repeat_interleave(repeats, -1),
        None if zeros is None else zeros.repeat_interleave(repeats, -1),
    )


def _unpack(data: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """Each `run` bytes give their lowest fields, then their next ones, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    fields = data.unflatten(-1, (-1, 1, run)) >> shifts[:, None]
    return (fields & 2**bits - 1).flatten(-3)


def _little_endian(data: torch.Tensor) -> torch.Tensor:
    shifts = 8 * torch.arange(data.shape[-1], dtype=torch.int32, device=data.device)
    return (data.int() << shifts).sum(-1, dtype=torch.int32)


def _scale_and_negated_minimum(data: torch.Tensor) -> torch.Tensor:
    return _little_endian(data) ^ -(2**31)


def _legacy(blocks: torch.Tensor, header: int) -> Parts:
    integers = _unpack(blocks[..., -16:], 4, 16)
    if blocks.shape[-1] > header + 16:
        integers |= _unpack(blocks[..., header:-16], 1, 1) << 4
    return Parts(integers, _little_endian(blocks[..., :header]))


def _q8_0(blocks: torch.Tensor) -> Parts:
    return Parts(blocks[..., 2:] ^ 128, _little_endian(blocks[..., :2]))


def _q2_k(blocks: torch.Tensor) -> Parts:
    multipliers, integers, scales = blocks.split((16, 64, 4), -1)
    return Parts(
        _unpack(integers, 2, 32), _scale_and_negated_minimum(scales), multipliers
    )


def _q3_k(blocks: torch.Tensor) -> Parts:
    high, low, bottom, top, scale = blocks.split((32, 64, 8, 4, 2), -1)
    multipliers = _unpack(bottom, 4, 8) | _unpack(top, 2, 4) << 4
    integers = _unpack(low, 2, 32) | _unpack(high, 1, 32) << 2
    return Parts(integers, _little_endian(scale), multipliers + (128 - 32))


def _q4_k_or_q5_k(blocks: torch.Tensor) -> Parts:
    integers = _unpack(blocks[..., -128:], 4, 32)
    if blocks.shape[-1] > 144:
        integers |= _unpack(blocks[..., 16:48], 1, 32) << 4
    a, b, shared = blocks[..., 4:16].int().chunk(3, -1)
    of_scale = torch.cat((a & 63, shared & 15 | a >> 6 << 4), -1)
    of_offset = torch.cat((b & 63, shared >> 4 | b >> 6 << 4), -1)
    scales = _scale_and_negated_minimum(blocks[..., :4])
    return Parts(integers, scales, of_scale | of_offset << 8)


def _q6_k(blocks: torch.Tensor) -> Parts:
    low, high, multipliers, scale = blocks.split((128, 64, 16, 2), -1)
    integers = _unpack(low, 4, 64) | _unpack(high, 2, 32) << 4
    return Parts(integers, _little_endian(scale), multipliers ^ 128)


def _iq4_xs(blocks: torch.Tensor) -> Parts:
    scale, top, bottom, integers = blocks.split((2, 2, 4, 128), -1)
    multipliers = _unpack(bottom, 4, 1) | _unpack(top, 2, 1) << 4
    return Parts(
        _unpack(integers, 4, 16), _little_endian(scale), multipliers + (128 - 32)
    )


_scaled = partial(_legacy, header=2)
_shifted = partial(_legacy, header=4)
_GGUF: dict[str, tuple[Layout, Callable[[torch.Tensor], Parts]]] = {
    "Q4_0": (Layout(4, zero=8), _scaled),
    "Q4_1": (Layout(4, has_offsets=True), _shifted),
    "Q5_0": (Layout(4, 1, zero=16), _scaled),
    "Q5_1": (Layout(4, 1, has_offsets=True), _shifted),
    "Q8_0": (Layout(8, zero=128), _q8_0),
    "Q2_K": (Layout(2, 0, 16, has_offsets=True, multiplier_bits=4), _q2_k),
    "Q3_K": (Layout(2, 1, 16, zero=4, multiplier_bits=8), _q3_k),
    "Q4_K": (Layout(4, has_offsets=True, multiplier_bits=8), _q4_k_or_q5_k),
    "Q5_K": (Layout(4, 1, has_offsets=True, multiplier_bits=8), _q4_k_or_q5_k),
    "Q6_K": (Layout(4, 2, 16, zero=32, multiplier_bits=8), _q6_k),
    "IQ4_NL": (Layout(4, zero=128, has_codebook=True), _scaled),
    "IQ4_XS": (Layout(4, zero=128, multiplier_bits=8, has_codebook=True), _iq4_xs),
}
