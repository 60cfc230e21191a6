"""Moves each encoding's fields into the kernels' layout. No value is rounded."""

import torch

from platform_plugins.kernels.quantized.dequantize import FLOAT_TYPES
from platform_plugins.kernels.quantized.fields import bit_fields
from platform_plugins.kernels.quantized.scalar_types import SCALAR_TYPES
from platform_plugins.kernels.quantized.triton_gemm.layout import (
    PLAIN,
    WHOLE_ROW,
    Layout,
    Parts,
    pack,
)
from platform_plugins.kernels.quantized.weight import FP8, INT4, NVFP4, PackedWeight

# Unpacking takes about ten bytes for each weight, so it goes this many at a time.
_CHUNK_WEIGHTS = 2**24
_MIN_GROUP = 16
_SCALE_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def layout_of(weight: PackedWeight) -> Layout | None:
    """None for a weight that the kernels cannot read in place."""
    if weight.encoding in FLOAT_TYPES:
        return PLAIN
    if weight.scales is None:
        return _GGUF.get(weight.encoding.name)
    if weight.encoding == NVFP4:
        return _NVFP4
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
        exponent_bits=4 if weight.encoding == FP8 else 0,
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
        return _gguf_parts(weight, layout)
    scales, zeros = weight.scales, weight.zeros
    if layout.scale_bits == 32:
        scales = scales.view(torch.int32)
    else:
        scales = _bits(scales)
        if zeros is not None:
            scales, zeros = scales | zeros.int() << 16, None
    if weight.encoding == NVFP4:
        blocks = weight.data.unflatten(-1, (-1, NVFP4.block_bytes))
        return Parts(bit_fields(blocks[..., 1:], 4).flatten(-2), scales, blocks[..., 0])
    # A group of 96 becomes three of 32.
    repeats = max(1, weight.group_size // layout.group_size)
    return Parts(
        bit_fields(weight.data, layout.low_bits),
        scales.repeat_interleave(repeats, -1),
        None if zeros is None else zeros.repeat_interleave(repeats, -1),
    )


def _gguf_parts(weight: PackedWeight, layout: Layout) -> Parts:
    blocks = weight.data.reshape(-1, weight.encoding.block_bytes)
    factors, height = SCALAR_TYPES[weight.encoding](blocks), weight.out_features
    scale = factors.scale.bfloat16() if layout.scales_are_bfloat16 else factors.scale
    scales, details = _bits(scale), None
    if factors.offset is not None:
        scales |= _bits(factors.offset) << 16
    if factors.steps is not None:
        details = factors.steps.int().reshape(height, -1)
        if factors.offset_steps is None:
            details += 128
        else:
            of_offsets = factors.offset_steps.int().reshape(height, -1)
            details |= of_offsets << layout.multiplier_bits
    return Parts(factors.codes.reshape(height, -1), scales.reshape(height, -1), details)


def _bits(halves: torch.Tensor) -> torch.Tensor:
    return halves.view(torch.int16).int() & 0xFFFF


_NVFP4 = Layout(4, 0, 16, multiplier_bits=8, scale_bits=32, exponent_bits=2)
_GGUF = {
    "Q4_0": Layout(4, zero=8),
    "Q4_1": Layout(4, has_offsets=True),
    "Q5_0": Layout(4, 1, zero=16),
    "Q5_1": Layout(4, 1, has_offsets=True),
    "Q8_0": Layout(8, zero=128),
    "Q2_K": Layout(2, 0, 16, has_offsets=True, multiplier_bits=4),
    "Q3_K": Layout(2, 1, 16, zero=4, multiplier_bits=8),
    "Q4_K": Layout(4, has_offsets=True, multiplier_bits=8),
    "Q5_K": Layout(4, 1, has_offsets=True, multiplier_bits=8),
    "Q6_K": Layout(4, 2, 16, zero=32, multiplier_bits=8),
    "IQ4_NL": Layout(4, zero=128, has_codebook=True),
    "IQ4_XS": Layout(4, zero=128, multiplier_bits=8, has_codebook=True),
    "MXFP4": Layout(4, scales_are_bfloat16=True, exponent_bits=2),
}
