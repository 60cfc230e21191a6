"""Device code that turns the words of `layout.py` into a tile of weights.

Every step is elementwise or a view. Triton then reads the packed words straight into
the matrix unit's register order, and no unpacked value goes through shared memory.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

# IQ4_NL's levels plus 128, four to a word, the first in the lowest byte.
_LEVELS_0 = tl.constexpr(0x3F2D1801)
_LEVELS_4 = tl.constexpr(0x766A5D4F)
_LEVELS_8 = tl.constexpr(0xA6998D81 - 2**32)
_LEVELS_12 = tl.constexpr(0xF1D9C5B5 - 2**32)


@triton.jit
def _integers(plane, rows, valid, start, N, K, BITS: tl.constexpr, WIDTH: tl.constexpr):
    """[rows, WIDTH / 8, 4] with a column in each half, and where the plane ends."""
    SPAN: tl.constexpr = 128 // BITS
    spans = start // SPAN + tl.arange(0, WIDTH // SPAN)[:, None, None]
    offsets = (spans * N + rows[None, :, None]) * 4 + tl.arange(0, 4)[None, None, :]
    mask = (spans * SPAN < K) & valid[None, :, None]
    words = tl.load(plane + offsets, mask=mask, other=0).permute(1, 0, 2)
    shifts = tl.arange(0, 16 // BITS)[None, None, :, None] * BITS
    pairs = (words[:, :, None, :] >> shifts) & (((1 << BITS) - 1) * 0x10001)
    return pairs.reshape(rows.shape[0], WIDTH // 8, 4), plane + tl.cdiv(K, SPAN) * N * 4


@triton.jit
def _fields(
    plane,
    rows,
    valid,
    start,
    N,
    K,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """[rows, groups] with a field in the lowest bits, and where the plane ends."""
    PER_WORD: tl.constexpr = 32 // BITS
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    WORDS: tl.constexpr = (GROUPS + PER_WORD - 1) // PER_WORD
    first = start // GROUP
    length = (K - 1) // GROUP // PER_WORD + 1
    steps = first // PER_WORD + tl.arange(0, WORDS)[:, None]
    mask = (steps < length) & valid[None, :]
    words = tl.load(plane + steps * N + rows[None, :], mask=mask, other=0).permute(1, 0)
    if GROUPS < PER_WORD:
        words >>= first % PER_WORD * BITS
    fields = words[:, :, None] >> tl.arange(0, GROUPS // WORDS)[None, None, :] * BITS
    return fields.reshape(rows.shape[0], GROUPS), plane + length * N


@triton.jit
def _repeat(values, WIDTH: tl.constexpr):
    """Stretches [rows, groups] to [rows, WIDTH]."""
    ROWS: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1]
    stretched = values[:, :, None].broadcast_to(ROWS, GROUPS, WIDTH // GROUPS)
    return stretched.reshape(ROWS, WIDTH)


@triton.jit
def _low_half(words, dtype: tl.constexpr):
    return words.to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def _small_float(integers):
    """For 0 to 2**23. A conversion instruction has an eighth of these two's speed."""
    return (integers | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def _level(index):
    lower = tl.where((index & 4) == 0, _LEVELS_0, _LEVELS_4)
    upper = tl.where((index & 4) == 0, _LEVELS_8, _LEVELS_12)
    return (tl.where((index & 8) == 0, lower, upper) >> (index & 3) * 8) & 255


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
def load_weights(
    matrix,
    rows,
    valid,
    start,
    N,
    K,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    MATH: tl.constexpr,
):
    """[rows, WIDTH] from column `start`, scaled in the type MATH.

    Rows that are not `valid`, and columns past K, hold something finite.
    """
    if LAYOUT.low_bits == 0:
        columns = start + tl.arange(0, WIDTH)[None, :]
        mask = valid[:, None] & (columns < K)
        weights = tl.load(matrix + rows[:, None] * K + columns, mask=mask, other=0.0)
    else:
        weights = _dequantize(matrix, rows, valid, start, N, K, LAYOUT, WIDTH, MATH)
    return weights


@triton.jit
def _dequantize(
    plane,
    rows,
    valid,
    start,
    N,
    K,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    MATH: tl.constexpr,
):
    pairs, plane = _integers(plane, rows, valid, start, N, K, LAYOUT.low_bits, WIDTH)
    if LAYOUT.high_bits:
        high, plane = _integers(
            plane, rows, valid, start, N, K, LAYOUT.high_bits, WIDTH
        )
        pairs |= high << LAYOUT.low_bits
    if LAYOUT.has_codebook:
        pairs = _level(pairs) | (_level(pairs >> 16) << 16)
    SCALE_BITS: tl.constexpr = LAYOUT.scale_field_bits
    fields, plane = _fields(
        plane, rows, valid, start, N, K, SCALE_BITS, LAYOUT.scale_group, WIDTH
    )
    details = fields
    if LAYOUT.detail_bits:
        details, plane = _fields(
            plane,
            rows,
            valid,
            start,
            N,
            K,
            LAYOUT.detail_bits,
            LAYOUT.group_size,
            WIDTH,
        )
    scales, offsets = _scales_and_offsets(fields, details, LAYOUT)

    # An integer in the mantissa of 1024 (128 in bfloat16) is that float plus itself.
    EXACT: tl.constexpr = tl.bfloat16 if tl.bfloat16 == MATH else tl.float16
    BASE: tl.constexpr = 0x4300 if tl.bfloat16 == MATH else 0x6400
    # Hidden from the compiler, which joins `& a | b` only if one is not a constant.
    pairs |= BASE * 0x10001 + (K >> 31)
    biased = tl.join(_low_half(pairs, EXACT), _low_half(pairs >> 16, EXACT))
    if LAYOUT.has_zeros:
        zeros = details & 255
    elif LAYOUT.has_offsets and tl.float32 != MATH:
        # Around the middle level the offset is small, and so is its rounding error.
        MIDDLE: tl.constexpr = 1 << (LAYOUT.low_bits + LAYOUT.high_bits - 1)
        zeros = tl.full(scales.shape, MIDDLE, tl.int32)
        offsets += MIDDLE * scales
    else:
        zeros = tl.full(scales.shape, LAYOUT.zero, tl.int32)
    zeros = _repeat(_low_half(zeros | BASE, EXACT), WIDTH)
    weights = (biased.reshape(rows.shape[0], WIDTH) - zeros).to(MATH)
    weights *= _repeat(scales.to(MATH), WIDTH)
    if LAYOUT.has_offsets:
        weights += _repeat(offsets.to(MATH), WIDTH)
    return weights
