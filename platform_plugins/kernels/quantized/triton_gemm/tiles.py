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

_BOTH_HALVES = tl.constexpr(0x10001)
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
    scaled_late: bool = False
    """Whether its sums are scaled instead of its weights, which few tokens prefer."""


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
def load_scales(matrix, row, column, N, K, SLICES: tl.constexpr, TILE: tl.constexpr):
    """What a tile that is scaled late has left out: float32 [SLICES, rows]."""
    GROUP: tl.constexpr = TILE.layout.group_size
    plane = matrix + tl.cdiv(K, 128 // TILE.layout.low_bits) * N * 4
    steps = tl.arange(0, SLICES)[:, None] * (TILE.columns // SLICES)
    rows = row + tl.arange(0, TILE.rows)[None, :]
    pointers = plane + column // GROUP * N + (steps // GROUP * N + rows)
    fields = _load(pointers, (column + steps < K) & (rows < N), TILE)
    scales, _ = _scales_and_offsets(fields, TILE)
    return scales.to(tl.float32)


@triton.jit
def _dequantize(plane, row, column, N, K, TILE: tl.constexpr):
    LAYOUT: tl.constexpr = TILE.layout
    low, plane = _integers(plane, row, column, N, K, LAYOUT.low_bits, 0, TILE)
    high = None
    if LAYOUT.high_bits:
        high, plane = _integers(
            plane, row, column, N, K, LAYOUT.high_bits, LAYOUT.low_bits, TILE
        )
    fields, plane = _fields(
        plane, row, column, N, K, LAYOUT.scale_field_bits, LAYOUT.scale_group, TILE
    )
    scales, offsets = _scales_and_offsets(fields, TILE)
    if LAYOUT.multiplier_bits:
        multipliers = _multipliers(plane, row, column, N, K, TILE).to(scales.dtype)
        if LAYOUT.has_offsets:
            GROUPS: tl.constexpr = TILE.columns // LAYOUT.group_size
            multipliers, of_offsets = multipliers.reshape(TILE.rows, GROUPS, 2).split()
            offsets = _repeat(offsets, GROUPS) * of_offsets
        scales = _repeat(scales, multipliers.shape[1]) * multipliers

    zeros = fields >> 16
    if LAYOUT.has_zeros and LAYOUT.detail_bits:
        zeros, _ = _fields(
            plane, row, column, N, K, LAYOUT.detail_bits, LAYOUT.group_size, TILE
        )
    # Around the middle level an offset is small, and so is its rounding error.
    CENTRED: tl.constexpr = LAYOUT.has_offsets and TILE.math != tl.float32
    MIDDLE: tl.constexpr = 1 << (LAYOUT.low_bits + LAYOUT.high_bits - 1)
    ZERO: tl.constexpr = MIDDLE if CENTRED else LAYOUT.zero
    if CENTRED:
        offsets += MIDDLE * scales

    if LAYOUT.exponent_bits:
        weights = _small_floats(low, LAYOUT.low_bits, LAYOUT.exponent_bits, TILE)
        weights = weights.reshape(TILE.rows, TILE.columns).to(TILE.math)
    elif LAYOUT.is_nibbles and TILE.math != tl.bfloat16:
        # A float16's mantissa spans two nibbles, so the odd ones need no shift.
        even, _ = (
            low.reshape(TILE.rows, TILE.columns // 16, 2, 4).permute(0, 1, 3, 2).split()
        )
        both = tl.join(
            _less_zeros(even, None, zeros, ZERO, 0, TILE),
            _less_zeros(even, None, zeros, ZERO, 4, TILE),
        )
        both = both.reshape(TILE.rows, TILE.columns // 16, 8, 2).permute(0, 1, 3, 2)
        weights = both.reshape(TILE.rows, TILE.columns).to(TILE.math)
    else:
        weights = _less_zeros(low, high, zeros, ZERO, 0, TILE).to(TILE.math)
    if not TILE.scaled_late:
        weights *= _repeat(scales.to(TILE.math), TILE.columns)
    if LAYOUT.has_offsets:
        weights += _repeat(offsets.to(TILE.math), TILE.columns)
    return weights


@triton.jit
def _less_zeros(
    low, high, zeros, ZERO: tl.constexpr, AT: tl.constexpr, TILE: tl.constexpr
):
    """The integers at bit AT, less their zero point, as exact 16-bit floats.

    An integer in the mantissa of 1024 (128 in bfloat16) is that float plus itself.
    """
    LAYOUT: tl.constexpr = TILE.layout
    IS_BFLOAT16: tl.constexpr = TILE.math == tl.bfloat16
    EXACT: tl.constexpr = tl.bfloat16 if IS_BFLOAT16 else tl.float16
    BASE: tl.constexpr = 128 if IS_BFLOAT16 else 1024 >> AT
    BASE_BITS: tl.constexpr = 0x4300 if IS_BFLOAT16 else 0x6400 - (AT << 10)
    MASK: tl.constexpr = 255 if LAYOUT.has_codebook else (1 << LAYOUT.low_bits) - 1
    if LAYOUT.has_codebook:
        low = _level(low) | (_level(low >> 16) << 16)
    base = tl.full(low.shape, BASE_BITS * _BOTH_HALVES, tl.int32)
    pairs = _insert(low, (MASK << AT) * _BOTH_HALVES, base, TILE)
    if LAYOUT.high_bits:
        HIGH_MASK: tl.constexpr = ((1 << LAYOUT.high_bits) - 1) << LAYOUT.low_bits
        pairs = _insert(high, HIGH_MASK * _BOTH_HALVES, pairs, TILE)
    values = _halves(pairs, EXACT, TILE).reshape(TILE.rows, low.shape[1] * 8)
    if LAYOUT.has_zeros:
        zeros = _low_half(((zeros & 255) << AT) + BASE_BITS, EXACT)
        values -= _repeat(zeros, values.shape[1])
    else:
        values -= BASE + ZERO
    return values


@triton.jit
def _small_floats(
    pairs, BITS: tl.constexpr, EXPONENT_BITS: tl.constexpr, TILE: tl.constexpr
):
    """The float at bit 0 of each half, as an exact float16.

    With its mantissa where float16's begins, only the exponent's bias is off.
    """
    SIGN: tl.constexpr = 1 << (BITS - 1)
    signs = (pairs & SIGN * _BOTH_HALVES) << (16 - BITS)
    sizes = (pairs & (SIGN - 1) * _BOTH_HALVES) << (11 - BITS + EXPONENT_BITS)
    REBIAS: tl.constexpr = 1 << (16 - (1 << (EXPONENT_BITS - 1)))
    return _halves(signs | sizes, tl.float16, TILE) * REBIAS


@triton.jit
def _integers(
    plane, row, column, N, K, BITS: tl.constexpr, AT: tl.constexpr, TILE: tl.constexpr
):
    """[rows, columns / 8, 4], a column at bit AT of each half; and the plane's end."""
    SPAN: tl.constexpr = 128 // BITS
    SPANS: tl.constexpr = TILE.columns // SPAN
    spans = column // SPAN + tl.arange(0, SPANS)[:, None]
    places = row * 4 + tl.arange(0, TILE.rows * 4)[None, :]
    inside = (spans * SPAN < K) & (places < N * 4)
    words = _load(plane + spans * N * 4 + places, inside, TILE)
    if AT:
        words = _rotate_right(words, 32 - AT)
    pairs = _shifted(words, 16 // BITS, BITS, AT > 0).reshape(
        SPANS, TILE.rows, 4, 16 // BITS
    )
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
    SPAN: tl.constexpr = GROUP * PER_WORD
    SPANS: tl.constexpr = (TILE.columns + SPAN - 1) // SPAN
    length = (K - 1) // SPAN + 1
    spans = column // SPAN + tl.arange(0, SPANS)[:, None]
    rows = row + tl.arange(0, TILE.rows)[None, :]
    words = _load(plane + spans * N + rows, (spans < length) & (rows < N), TILE)
    fields = _shifted(words, PER_WORD, BITS, False).permute(1, 0, 2)
    return fields.reshape(TILE.rows, SPANS * PER_WORD), plane + length * N


@triton.jit
def _scales_and_offsets(fields, TILE: tl.constexpr):
    LAYOUT: tl.constexpr = TILE.layout
    if LAYOUT.scale_bits == 32:
        scales = fields.to(tl.float32, bitcast=True)
    elif LAYOUT.scales_are_bfloat16:
        scales = _low_half(fields, tl.bfloat16).to(tl.float32)
    else:
        scales = _low_half(fields, tl.float16)
    offsets = _low_half(fields >> 16, tl.float16)
    if TILE.math != tl.float16:
        # It holds a K type's products exactly, so they are rounded once at most.
        scales, offsets = scales.to(tl.float32), offsets.to(tl.float32)
    return scales, offsets


@triton.jit
def _multipliers(plane, row, column, N, K, TILE: tl.constexpr):
    """float16 [rows, multipliers], unpacked two at a time like the integers."""
    LAYOUT: tl.constexpr = TILE.layout
    BITS: tl.constexpr = LAYOUT.multiplier_bits
    SPAN: tl.constexpr = LAYOUT.group_size * 32 // LAYOUT.detail_bits
    words, _ = _fields(plane, row, column, N, K, 32, SPAN, TILE)
    pairs = _shifted(words, 16 // BITS, BITS, False)
    if LAYOUT.exponent_bits:
        values = _small_floats(pairs, 8, 4, TILE)
    else:
        base = tl.full(pairs.shape, 0x6400 * _BOTH_HALVES, tl.int32)
        pairs = _insert(pairs, ((1 << BITS) - 1) * _BOTH_HALVES, base, TILE)
        values = _halves(pairs, tl.float16, TILE)
        values -= 1024 if LAYOUT.has_offsets else 1152
    return values.permute(0, 1, 3, 2).reshape(TILE.rows, words.shape[1] * 32 // BITS)


@triton.jit
def _load(pointers, inside, TILE: tl.constexpr):
    return tl.load(pointers, mask=inside, other=0) if TILE.ragged else tl.load(pointers)


@triton.jit
def _shifted(words, COUNT: tl.constexpr, BITS: tl.constexpr, WRAP: tl.constexpr):
    """[a, b] to [a, b, COUNT]: each word shifted right by 0, BITS, 2 * BITS..."""
    copies = words
    for level in tl.static_range(1, 5):
        if COUNT >> level:
            if WRAP:
                moved = _rotate_right(copies, (COUNT >> level) * BITS)
            else:
                moved = copies >> (COUNT >> level) * BITS
            copies = tl.join(copies, moved)
    return copies.reshape(words.shape[0], words.shape[1], COUNT)


@triton.jit
def _rotate_right(words, BITS: tl.constexpr):
    """One instruction, like a shift, but it keeps the fields that pass bit 0."""
    return (words.to(tl.uint32) >> BITS).to(tl.int32) | (words << (32 - BITS))


@triton.jit
def _repeat(values, WIDTH: tl.constexpr):
    """Stretches [rows, groups] to [rows, WIDTH]."""
    ROWS: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1]
    stretched = values[:, :, None].broadcast_to(ROWS, GROUPS, WIDTH // GROUPS)
    return stretched.reshape(ROWS, WIDTH)


@triton.jit
def _insert(words, MASK: tl.constexpr, into, TILE: tl.constexpr):
    """`words & MASK | into`. Left to itself, ptxas takes two steps."""
    mask = tl.full(words.shape, MASK, tl.int32)
    if TILE.ptx:
        code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        into = tl.inline_asm_elementwise(
            code, "=r,r,r,r", [words, mask, into], tl.int32, True, 1
        )
    else:
        into |= words & mask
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
def _level(index):
    lower = tl.where((index & 4) == 0, _LEVELS_0, _LEVELS_4)
    upper = tl.where((index & 4) == 0, _LEVELS_8, _LEVELS_12)
    return (tl.where((index & 8) == 0, lower, upper) >> (index & 3) * 8) & 255
