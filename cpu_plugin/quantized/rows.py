"""Rewrites the rows of any encoding as plain arrays of bit fields, losing nothing."""

import functools
from dataclasses import dataclass

import torch

from platform_plugins.kernels.quantized.code_book_types import (
    CODE_BOOK_TYPES,
    code_book,
)
from platform_plugins.kernels.quantized.dequantize import FLOAT_TYPES
from platform_plugins.kernels.quantized.fields import bit_fields
from platform_plugins.kernels.quantized.scalar_types import FP4_LEVELS, SCALAR_TYPES
from platform_plugins.kernels.quantized.weight import (
    FP8,
    INT4,
    INT8,
    NVFP4,
    PackedWeight,
)

# TQ1_0 is left out: two bits for each of its codes would make it 1.22 times as large.
_CODE_BITS = {
    name: bits
    for bits, names in {
        2: ("Q2_K", "TQ2_0"),
        3: ("Q3_K",),
        4: ("int4", "Q4_0", "Q4_1", "Q4_K", "IQ4_NL", "IQ4_XS", "MXFP4", "nvfp4"),
        5: ("Q5_0", "Q5_1", "Q5_K"),
        6: ("Q6_K",),
        8: ("int8", "Q8_0", "fp8"),
        16: ("F16", "BF16"),
        32: ("F32",),
    }.items()
    for name in names
}
READABLE = (*_CODE_BITS, *(encoding.name for encoding in CODE_BOOK_TYPES))


@dataclass(frozen=True)
class Field:
    data: torch.Tensor
    """uint8 [num_rows, bytes]: each row's values end to end, lowest bits first"""
    bits: int

    @property
    def count(self) -> int:
        return 8 * self.data.shape[1] // self.bits


@dataclass(frozen=True)
class Rows:
    codes: Field
    """One for each weight. With a code book: its sign, or no bits at all."""
    header: dict[str, Field]
    scale_dtype: torch.dtype
    zero: int = 0
    first_step: int = 0
    step_stride: int = 1
    """A stored step n stands for first_step + n * step_stride."""
    levels: tuple[float, ...] = ()
    book: tuple[int, ...] = ()
    """Each entry as four-bit indices into `levels`."""


def take_apart(weight: PackedWeight) -> Rows:
    if weight.encoding in (INT4, INT8):
        return _integer_rows(weight)
    if weight.encoding == FP8:
        return _float8_rows(weight)
    if weight.encoding in FLOAT_TYPES:
        return _plain_rows(weight)
    blocks = weight.data.reshape(-1, weight.encoding.block_bytes)
    if weight.encoding == NVFP4:
        header = _fields(weight, scales=weight.scales, steps=blocks[:, 0])
        codes = _field(weight, blocks[:, 1:], 8).data
        return Rows(Field(codes, 4), header, torch.float32, levels=FP4_LEVELS)
    if weight.encoding in SCALAR_TYPES:
        return _scalar_rows(weight, blocks)
    return _code_book_rows(weight, blocks)


def _integer_rows(weight: PackedWeight) -> Rows:
    assert weight.scales is not None
    bits = _CODE_BITS[weight.encoding.name]
    header = _fields(weight, scales=weight.scales, zeros=weight.zeros)
    zero = 1 << (bits - 1) if weight.zeros is None else 0
    # Four-bit codes end to end are in pairs as they are.
    codes = Field(weight.data, 4) if bits == 4 else _in_pairs(weight, weight.data, bits)
    return Rows(codes, header, weight.scales.dtype, zero)


def _float8_rows(weight: PackedWeight) -> Rows:
    assert weight.scales is not None
    # panels.c reads a code as a float16, whose exponent's bias is larger by 8.
    header = _fields(weight, scales=weight.scales.float() * 256)
    return Rows(Field(weight.data, 8), header, torch.float32)


def _plain_rows(weight: PackedWeight) -> Rows:
    values = weight.data.view(FLOAT_TYPES[weight.encoding])
    if values.dtype == torch.bfloat16:  # as `_in_pairs`
        values = values.unflatten(1, (-1, 2, 4)).mT
    ones = torch.ones(weight.out_features, dtype=torch.float32, device=values.device)
    header = _fields(weight, scales=ones)
    return Rows(_field(weight, values, 8 * values.itemsize), header, torch.float32)


def _scalar_rows(weight: PackedWeight, blocks: torch.Tensor) -> Rows:
    name = weight.encoding.name
    factors = SCALAR_TYPES[weight.encoding](blocks)
    # MXFP4's are powers of two, which bfloat16 holds exactly.
    scale = factors.scale.bfloat16() if name == "MXFP4" else factors.scale
    steps, first_step = factors.steps, 0
    if steps is not None and steps.dtype == torch.int8:
        steps, first_step = steps.view(torch.uint8) ^ 128, -128
    # A byte for each step would make Q2_K 1.19 times as large.
    step_bits = 4 if name == "Q2_K" else 8
    return Rows(
        _in_pairs(weight, factors.codes, _CODE_BITS[name]),
        _fields(weight, scales=scale, offsets=factors.offset)
        | _fields(weight, step_bits, steps=steps, offset_steps=factors.offset_steps),
        scale.dtype,
        factors.zero,
        first_step,
        levels=factors.levels or (),
    )


def _code_book_rows(weight: PackedWeight, blocks: torch.Tensor) -> Rows:
    picks = CODE_BOOK_TYPES[weight.encoding](blocks)
    levels, book = _as_levels(weight.encoding.name)
    signs = Field(weight.data[:, :0], bits=0)
    if picks.signs is not None:
        # Four words of codes share a word of signs, each taking every fourth bit.
        interleaved = bit_fields(picks.signs, 1, run=4)
        signs = _field(weight, interleaved, 1)
    return Rows(
        signs,
        _fields(weight, scales=picks.scale, picks_low=picks.low)
        | _fields(weight, 4, steps=picks.steps)
        | _fields(weight, (len(book) // 256).bit_length() - 1, picks_high=picks.high),
        picks.scale.dtype,
        first_step=1,
        step_stride=2,
        levels=levels,
        book=book,
    )


@functools.cache
def _as_levels(name: str) -> tuple[tuple[float, ...], tuple[int, ...]]:
    """No book has over eight values, which leaves a code's top bit for the sign."""
    values, codes = code_book(name, torch.device("cpu")).unique(return_inverse=True)
    levels = values.tolist() + [0.0] * (8 - len(values))
    entries = (codes << 4 * torch.arange(codes.shape[1])).sum(dim=1)
    return (*levels, *(-level for level in levels)), tuple(entries.tolist())


def _in_pairs(weight: PackedWeight, codes: torch.Tensor, bits: int) -> Field:
    """A byte for each code becomes the order that `pair_at` in panels.c reads."""
    fours = codes.contiguous().view(torch.int32).view(-1, 4, 2)
    halves = _field(weight, fours.mT.contiguous().view(torch.uint8), bits).data
    words = halves.view(torch.int16).view(-1, 2, bits).mT
    return Field(_field(weight, words, 16).data, bits)


def _fields(
    weight: PackedWeight, bits: int | None = None, **arrays: torch.Tensor | None
) -> dict[str, Field]:
    return {
        name: _field(weight, values, bits or 8 * values.element_size())
        for name, values in arrays.items()
        if values is not None
    }


def _field(weight: PackedWeight, values: torch.Tensor, bits: int) -> Field:
    """With fewer than 8 bits, `values` is uint8, with a multiple of eight to a row."""
    data = values.flatten().clone(memory_format=torch.contiguous_format)
    if bits < 8:
        # Closes the gaps in pairs, then in fours, then in eights.
        eights = data.view(torch.int64)
        for count in (1, 2, 4):
            half = 8 * count
            low = sum(((1 << half) - 1) << start for start in range(0, 64, 2 * half))
            high = eights >> half & low
            eights &= low
            eights.add_(high, alpha=1 << count * bits)
        data = eights.view(torch.uint8).view(-1, 8)[:, :bits]
    return Field(data.view(torch.uint8).reshape(weight.out_features, -1), bits)
