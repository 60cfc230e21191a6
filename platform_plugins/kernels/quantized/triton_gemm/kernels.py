"""The device code of the quantized matmuls.

A program computes the transpose of its tile, weights times tokens: matrix units take
their left operand from registers, and let the right one be as narrow as eight tokens.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from platform_plugins.kernels.quantized.triton_gemm.tiles import (
    load_scales,
    load_weights,
)

_ROUTE_WIDTH = tl.constexpr(1024)


@triton.constexpr_function
def _padded(count):
    return 1 << (count - 1).bit_length()


@triton.jit
def _expert_tile(starts_ptr, tile, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """This tile's expert, and its range in the sorted rows; empty for a spare tile."""
    experts = tl.arange(0, _padded(EXPERTS))
    starts = tl.load(starts_ptr + experts, mask=experts < EXPERTS, other=0)
    ends = tl.load(starts_ptr + experts + 1, mask=experts < EXPERTS, other=0)
    num_tiles = tl.cdiv(ends - starts, BLOCK_M)
    own_tile = tile - (tl.cumsum(num_tiles, 0) - num_tiles)
    mine = (own_tile >= 0) & (own_tile < num_tiles)
    first = tl.sum(tl.where(mine, starts + own_tile * BLOCK_M, 0))
    return tl.sum(tl.where(mine, experts, 0)), first, tl.sum(tl.where(mine, ends, 0))


@triton.jit
def _await(sums):
    """Uses the sums, so that an asynchronous dot ends within its step.

    Otherwise the next weights could be unpacked over those that it still reads.
    """
    return tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=f,f", [sums], tl.float32, True, 1
    )


@triton.jit
def _regroup(weights, x):
    """Reorders each 32 columns of both alike, for Triton's lowering to mma.sync.

    It gives a thread four neighbouring columns, where the layout has two. In this
    order each thread again needs only its own words.
    """
    RUNS: tl.constexpr = weights.shape[1] // 32
    left = weights.reshape(weights.shape[0], RUNS, 2, 8, 2).permute(0, 1, 3, 2, 4)
    right = x.reshape(RUNS, 2, 8, 2, x.shape[-1]).permute(0, 2, 1, 3, 4)
    return left.reshape(weights.shape), right.reshape(x.shape)


@triton.jit(do_not_specialize=["M", "num_tiles"])
def multiply(
    x_ptr,
    words_ptr,
    bias_ptr,
    out_ptr,
    order_ptr,
    starts_ptr,
    M,
    N,
    K,
    num_tiles,
    x_stride,
    out_stride,
    expert_stride,
    TILE: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    MMA_SYNC: tl.constexpr,
):
    """x [M, K] times the weight [N, K], into out [splits * M, N].

    The grid's second axis splits K between programs, and SLICES between the warps of
    one. With experts, `order` lists the rows by expert and `starts` divides that list.
    """
    BLOCK_N: tl.constexpr = TILE.rows
    WIDTH: tl.constexpr = TILE.columns
    BLOCK_K: tl.constexpr = WIDTH // SLICES
    # Tokens vary fastest, so that programs which run together share their weights.
    tile, split = tl.program_id(0) % num_tiles, tl.program_id(1)
    row = tl.program_id(0) // num_tiles * BLOCK_N
    if EXPERTS:
        expert, first, end = _expert_tile(starts_ptr, tile, EXPERTS, BLOCK_M)
        if first >= end:
            return
        words_ptr += expert.to(tl.int64) * expert_stride
        places = first + tl.arange(0, BLOCK_M)
        exists = places < end
        tokens = tl.load(order_ptr + places, mask=exists, other=0).to(tl.int64)
    else:
        tokens = (tile * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
        exists = tokens < M

    steps, num_splits = tl.cdiv(K, WIDTH), tl.num_programs(1)
    columns = tl.arange(0, BLOCK_K)[:, None]
    if SLICES == 1:
        sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    else:
        sums = tl.zeros((SLICES, BLOCK_N, BLOCK_M), tl.float32)
        columns = tl.arange(0, SLICES)[:, None, None] * BLOCK_K + columns
    x_ptrs = x_ptr + tokens[None, :] * x_stride
    begin, stop = split * steps // num_splits, (split + 1) * steps // num_splits
    # Without `num_stages` here, only loads that lead to the dot would be prefetched.
    for step in tl.range(begin, stop, num_stages=STAGES):
        start = step * WIDTH
        mask = exists[None, :]
        if TILE.ragged:
            mask &= start + columns < K
        x = tl.load(x_ptrs + (start + columns), mask=mask, other=0.0)
        weights = load_weights(words_ptr, row, start, N, K, TILE).to(x.dtype)
        if MMA_SYNC:
            weights, x = _regroup(weights, x)
        if SLICES > 1:
            weights = weights.reshape(BLOCK_N, SLICES, BLOCK_K).permute(1, 0, 2)
        if TILE.scaled_late:
            scales = load_scales(words_ptr, row, start, N, K, SLICES, TILE)
            scales = (
                scales.reshape(BLOCK_N)[:, None] if SLICES == 1 else scales[:, :, None]
            )
            sums += scales * tl.dot(weights, x, input_precision="ieee")
        else:
            sums = tl.dot(weights, x, sums, input_precision="ieee")
            if TILE.ptx and SLICES == 1 and not MMA_SYNC:
                sums = _await(sums)
    if SLICES > 1:
        sums = tl.sum(sums, 0)

    rows = row + tl.arange(0, BLOCK_N)
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + rows, mask=rows < N).to(tl.float32)[:, None]
    out_ptrs = out_ptr + (split * M + tokens[None, :]) * out_stride + rows[:, None]
    tl.store(out_ptrs, sums, mask=(rows < N)[:, None] & exists[None, :])


@triton.jit(do_not_specialize=["M", "num_splits"])
def add_splits(
    partials_ptr,
    bias_ptr,
    out_ptr,
    M,
    N,
    num_splits,
    out_stride,
    MAX_SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Adds fp32 partials [splits, M, N] in a fixed order, and narrows the sum."""
    token = tl.program_id(1)
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.zeros((BLOCK_N,), tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        pointers = partials_ptr + (split * M + token) * N + rows
        sums += tl.load(pointers, mask=(rows < N) & (split < num_splits), other=0.0)
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + rows, mask=rows < N).to(tl.float32)
    tl.store(out_ptr + token * out_stride + rows, sums, mask=rows < N)


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["ids_ptr"])
def sort_rows(ids_ptr, order_ptr, starts_ptr, M):
    """A counting sort by expert, with a program for each. Negative ids are left out."""
    expert = tl.program_id(0)
    place = 0
    for base in range(0, M, _ROUTE_WIDTH):
        rows = base + tl.arange(0, _ROUTE_WIDTH)
        ids = tl.load(ids_ptr + rows, mask=rows < M, other=-1)
        place += tl.sum(((ids >= 0) & (ids < expert)).to(tl.int32))
    if expert == 0:
        tl.store(starts_ptr, 0)
    for base in range(0, M, _ROUTE_WIDTH):
        rows = base + tl.arange(0, _ROUTE_WIDTH)
        mine = tl.load(ids_ptr + rows, mask=rows < M, other=-1) == expert
        ranks = tl.cumsum(mine.to(tl.int32), 0)
        tl.store(order_ptr + place + ranks - 1, rows, mask=mine)
        place += tl.sum(mine.to(tl.int32))
    tl.store(starts_ptr + expert + 1, place)


@triton.jit(do_not_specialize_on_alignment=["ids_ptr"])
def copy_rows(ids_ptr, words_ptr, out_ptr, N, K, TILE: tl.constexpr):
    """Row ids[m] of the weight into out[m]; zeros if there is no such row."""
    token, start = tl.program_id(0), tl.program_id(1) * TILE.columns
    row = tl.load(ids_ptr + token)
    row = tl.where((row >= 0) & (row < N), row, N).to(tl.int32)
    weights = load_weights(words_ptr, row, start, N, K, TILE)
    columns = start + tl.arange(0, TILE.columns)[None, :]
    tl.store(out_ptr + token.to(tl.int64) * K + columns, weights, mask=columns < K)
