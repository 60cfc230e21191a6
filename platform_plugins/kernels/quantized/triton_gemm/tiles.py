"""Device code that turns the words of `layout.py` into a tile of weights.

After the loads, every step is a view or is elementwise with constants; even one arange
or scalar argument would spoil that. Triton then reads the packed words straight into
the matrix unit's register order, and no unpacked value goes through shared memory.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from dataclasses import dataclass

import triton
import triton.language as tl

from platform_plugins.kernels.quantized.triton_gemm.layout import Layout

# IQ4_NL's levels plus 128, four to a word, the first in the lowest byte.
_LEVELS_0 = tl.constexpr(0x3F2D1801)
_LEVELS_4 = tl.constexpr(0x766A5D4F)
_LEVELS_8 = tl.constexpr(0xA6998D81 - 2**32)
_LEVELS_12 = tl.constexpr(0xF1D9C5B5 - 2**32)


@dataclass(frozen=True)
class Tile:
    """What the compiler knows of a tile of weights."""

    layout: Layout
    rows: int
    columns: int
    math: tl.dtype
    """The type in which it is scaled."""
    ragged: bool = True
    """Whether it can reach past the matrix."""
    ptx: bool = False
    """Whether it may use NVIDIA's assembly."""


@triton.jit
def load_weights(matrix, row, column, N, K, TILE: tl.constexpr):
    """The tile at (row, column). Rows past N are zero, and columns past K finite."""
    if TILE.layout.low_bits == 0:
        rows = row + tl.arange(0, TILE.rows)[:, None]
        columns = column + tl.arange(0, TILE.columns)[None, :]
        weights = _load(matrix + rows * K + columns, (rows < N) & (columns < K), TILE)
    else:
        weights = _dequantize(matrix, row, column, N, K, TILE)
    return weights


@triton.jit
def _dequantize(plane, row, column, N, K, TILE: tl.constexpr):
    LAYOUT: tl.constexpr = TILE.layout
    # An integer in the mantissa of 1024 (128 in bfloat16) is that float plus itself.
    EXACT: tl.constexpr = tl.bfloat16 if TILE.math == tl.bfloat16 else tl.float16
    BASE: tl.constexpr = 0x4300 if TILE.math == tl.bfloat16 else 0x6400

    pairs, plane = _integers(plane, row, column, N, K, LAYOUT.low_bits, TILE)
    if LAYOUT.has_codebook:
        pairs = _level(pairs) | (_level(pairs >> 16) << 16)
    MASK: tl.constexpr = 255 if LAYOUT.has_codebook else (1 << LAYOUT.low_bits) - 1
    pairs = _insert(pairs, MASK, tl.full(pairs.shape, BASE * 0x10001, tl.int32), TILE)
    if LAYOUT.high_bits:
        high, plane = _integers(plane, row, column, N, K, LAYOUT.high_bits, TILE)
        HIGH_MASK: tl.constexpr = ((1 << LAYOUT.high_bits) - 1) << LAYOUT.low_bits
        pairs = _insert(high << LAYOUT.low_bits, HIGH_MASK, pairs, TILE)

    fields, plane = _fields(
        plane, row, column, N, K, LAYOUT.scale_field_bits, LAYOUT.scale_group, TILE
    )
    if LAYOUT.detail_bits:
        details, plane = _fields(
            plane, row, column, N, K, LAYOUT.detail_bits, LAYOUT.group_size, TILE
        )
    else:
        details = fields >> 16
    scales, offsets = _scales_and_offsets(fields, details, LAYOUT)

    weights = _halves(pairs, EXACT, TILE).reshape(TILE.rows, TILE.columns)
    if LAYOUT.has_zeros:
        weights -= _repeat(_low_half((details & 255) | BASE, EXACT), TILE.columns)
    else:
        # Around the middle level an offset is small, and so is its rounding error.
        CENTRED: tl.constexpr = LAYOUT.has_offsets and TILE.math != tl.float32
        MIDDLE: tl.constexpr = 1 << (LAYOUT.low_bits + LAYOUT.high_bits - 1)
        ZERO: tl.constexpr = MIDDLE if CENTRED else LAYOUT.zero
        weights -= _low_half(tl.full(weights.shape, BASE + ZERO, tl.int32), EXACT)
        if CENTRED:
            offsets += MIDDLE * scales
    weights = weights.to(TILE.math) * _repeat(scales.to(TILE.math), TILE.columns)
    if LAYOUT.has_offsets:
        weights += _repeat(offsets.to(TILE.math), TILE.columns)
    return weights


@triton.jit
def _integers(plane, row, column, N, K, BITS: tl.constexpr, TILE: tl.constexpr):
    """[rows, columns / 8, 4], a column low in each half; and where the plane ends."""
    SPAN: tl.constexpr = 128 // BITS
    SPANS: tl.constexpr = TILE.columns // SPAN
    spans = column // SPAN + tl.arange(0, SPANS)[:, None]
    places = row * 4 + tl.arange(0, TILE.rows * 4)[None, :]
    inside = (spans * SPAN < K) & (places < N * 4)
    words = _load(plane + spans * N * 4 + places, inside, TILE)
    pairs = _shifted(words, 16 // BITS, BITS).reshape(SPANS, TILE.rows, 4, 16 // BITS)
    pairs = pairs.permute(1, 0, 3, 2).reshape(TILE.rows, TILE.columns // 8, 4)
    return pairs, plane + tl.cdiv(K, SPAN) * N * 4


@triton.jit
def _fields(
    plane,
    row,
    column,
    N,
    K,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
):
    """[rows, groups] with a field in the lowest bits, and where the plane ends."""
    PER_WORD: tl.constexpr = 32 // BITS
    GROUPS: tl.constexpr = (TILE.columns + GROUP - 1) // GROUP
    WORDS: tl.constexpr = (GROUPS + PER_WORD - 1) // PER_WORD
    first = column // GROUP
    length = (K - 1) // GROUP // PER_WORD + 1
    steps = first // PER_WORD + tl.arange(0, WORDS)[:, None]
    rows = row + tl.arange(0, TILE.rows)[None, :]
    words = _load(plane + steps * N + rows, (steps < length) & (rows < N), TILE)
    if GROUPS < PER_WORD:
        words >>= first % PER_WORD * BITS
    fields = _shifted(words, GROUPS // WORDS, BITS).permute(1, 0, 2)
    return fields.reshape(TILE.rows, GROUPS), plane + length * N


@triton.jit
def _scales_and_offsets(fields, details, LAYOUT: tl.constexpr):
    """Both in float32, which holds a K type's products exactly."""
    if LAYOUT.scale_bits == 32:
        scales = fields.to(tl.float32, bitcast=True)
    elif LAYOUT.scales_are_bfloat16:
        scales = _low_half(fields, tl.bfloat16).to(tl.float32)
    else:
        scales = _low_half(fields, tl.float16).to(tl.float32)
    offsets = _low_half(fields >> 16, tl.float16).to(tl.float32)
    BITS: tl.constexpr = LAYOUT.multiplier_bits
    if BITS:
        MASK: tl.constexpr = (1 << BITS) - 1
        scales = _repeat(scales, details.shape[1])
        if LAYOUT.has_offsets:
            scales *= _small_float(details & MASK)
            offsets = _repeat(offsets, details.shape[1])
            offsets *= _small_float((details >> BITS) & MASK)
        else:
            scales *= _small_float((details & MASK) ^ 128) - 128.0
    return scales, offsets


@triton.jit
def _load(pointers, inside, TILE: tl.constexpr):
    return tl.load(pointers, mask=inside, other=0) if TILE.ragged else tl.load(pointers)


@triton.jit
def _shifted(words, COUNT: tl.constexpr, BITS: tl.constexpr):
    """[a, b] to [a, b, COUNT]: each word shifted right by 0, BITS, 2 * BITS..."""
    copies = words
    for level in tl.static_range(1, 5):
        if COUNT >> level:
            copies = tl.join(copies, copies >> (COUNT >> level) * BITS)
    return copies.reshape(words.shape[0], words.shape[1], COUNT)


@triton.jit
def _repeat(values, WIDTH: tl.constexpr):
    """Stretches [rows, groups] to [rows, WIDTH]."""
    ROWS: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1]
    stretched = values[:, :, None].broadcast_to(ROWS, GROUPS, WIDTH // GROUPS)
    return stretched.reshape(ROWS, WIDTH)


@triton.jit
def _insert(pairs, MASK: tl.constexpr, into, TILE: tl.constexpr):
    """`pairs & MASK | into`, in both halves. Left to itself, ptxas takes two steps."""
    mask = tl.full(pairs.shape, MASK * 0x10001, tl.int32)
    if TILE.ptx:
        code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        into = tl.inline_asm_elementwise(
            code, "=r,r,r,r", [pairs, mask, into], tl.int32, True, 1
        )
    else:
        into |= pairs & mask
    return into


@triton.jit
def _halves(pairs, dtype: tl.constexpr, TILE: tl.constexpr):
    """Each word as two floats. In assembly, they stay in the word's register."""
    if TILE.ptx:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
        )
    else:
        low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    return tl.join(low, high).to(dtype, bitcast=True)


@triton.jit
def _low_half(words, dtype: tl.constexpr):
    return words.to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def _small_float(integers):
    """For 0 to 2**23. A conversion instruction is several times slower than these."""
    return (integers | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def _level(index):
    lower = tl.where((index & 4) == 0, _LEVELS_0, _LEVELS_4)
    upper = tl.where((index & 4) == 0, _LEVELS_8, _LEVELS_12)
    return (tl.where((index & 8) == 0, lower, upper) >> (index & 3) * 8) & 255
