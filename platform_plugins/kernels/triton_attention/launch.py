"""Checks a call of paged attention, sizes its grids and launches the kernels."""

from math import gcd

import torch

from platform_plugins.kernels.chips import chip_of
from platform_plugins.kernels.triton_attention import kernels, settings

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FP8_DTYPES = {
    torch.float8_e4m3fn: "e4m3fn",
    torch.float8_e4m3fnuz: "e4m3fnuz",
    torch.float8_e5m2: "e5m2",
}
MAX_HEAD_SIZE = 512

_ALL, _SHORT, _LONG = kernels.ALL.value, kernels.SHORT.value, kernels.LONG.value
_MAX_SPLITS = 64
# With fewer keys than this for each row of a tile, merging costs more than it saves.
_MIN_SPLIT_PER_ROW = 4
# Up to here (speculative decoding), a few decode tiles beat one mostly empty tile.
_MAX_DECODE_ROWS = 32


def paged_attention(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    output: torch.Tensor,
    *,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    block_table: torch.Tensor,
    max_query_len: int,
    scale: float,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
) -> None:
    """Writes causal attention over the cache, which already holds the new tokens.

    query, output: [num_tokens, num_heads, head_size], each head contiguous. Rows that
        belong to no request are left as they are.
    kv_cache: [num_blocks, num_kv_heads, block_size, 2 * head_size], K then V, with any
        strides, in the query's dtype or one of `FP8_DTYPES`.
    query_start_loc: [num_requests + 1]. seq_lens: [num_requests], with the new tokens.
    block_table: [num_requests, max_blocks].
    max_query_len: chooses the tiles. A wrong value costs only speed.
    sliding_window: how many keys a token sees, its own included.
    alibi_slopes, sinks: [num_heads].
    k_scale, v_scale: one float32 each, by which a float8 cache is multiplied.

    Nothing is read back to the host, so a call can be captured in a graph.
    """
    # The dispatcher adds microseconds, so only a trace goes through it.
    run = _operator if torch.compiler.is_compiling() else _launch
    run(
        query,
        kv_cache,
        output,
        query_start_loc,
        seq_lens,
        block_table,
        max_query_len,
        scale,
        sliding_window or 0,
        float(soft_cap or 0),
        alibi_slopes,
        sinks,
        k_scale,
        v_scale,
    )


def _launch(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    output: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    block_table: torch.Tensor,
    max_query_len: int,
    scale: float,
    sliding_window: int,
    soft_cap: float,
    alibi_slopes: torch.Tensor | None,
    sinks: torch.Tensor | None,
    k_scale: torch.Tensor | None,
    v_scale: torch.Tensor | None,
) -> None:
    _check(query, kv_cache, output, block_table, scale)
    num_tokens, num_heads, head_size = query.shape
    _, num_kv_heads, block_size, _ = kv_cache.shape
    num_requests = min(seq_lens.shape[0], query_start_loc.shape[0] - 1)
    if not num_tokens or num_requests < 1:
        return
    group = num_heads // num_kv_heads
    head_padded = max(16, 1 << (head_size - 1).bit_length())
    chip = chip_of(query.device)

    fp8_bits = FP8_DTYPES.get(kv_cache.dtype)
    if fp8_bits is None:
        k_scale = v_scale = None
    elif k_scale is None or v_scale is None:
        raise ValueError(f"A {kv_cache.dtype} KV cache needs k_scale and v_scale.")
    elif settings.has_float8(chip.family) and fp8_bits != "e4m3fnuz":
        fp8_bits = None
    else:
        kv_cache = kv_cache.view(torch.uint8)

    decode, prefill = settings.tilings_for(
        chip.family, head_size, query.dtype == torch.float32
    )
    if max_query_len == 1 or max_query_len * group <= _MAX_DECODE_ROWS:
        passes = [(decode, _ALL)]
    elif num_tokens > (num_requests - 1) * max_query_len + decode.rows // group:
        passes = [(prefill, _ALL)]  # too many tokens for any request to be short
    else:
        passes = [(prefill, _LONG), (decode, _SHORT)]

    max_keys = block_table.shape[1] * block_size
    max_keys = min(max_keys, sliding_window or max_keys)
    output_strides = output.stride()[:2]
    for tiling, serves in passes:
        rows = tiling.rows
        num_tiles = num_requests
        if serves != _SHORT:
            slack = rows - gcd(group, rows)
            num_tiles = (num_tokens * group + num_requests * slack) // rows
        num_programs = num_tiles * num_kv_heads
        min_split = _MIN_SPLIT_PER_ROW * rows
        wanted = chip.num_cores * tiling.programs_per_core // num_programs
        num_splits = max(1, min(wanted, max_keys // min_split, _MAX_SPLITS))
        num_records = num_programs * num_splits if num_splits > 1 else 1
        partials = torch.empty(
            num_records * rows * (head_padded + 2),
            dtype=torch.float32,
            device=query.device,
        )
        batch = (scale, num_requests, num_splits, serves)
        constants = (
            num_kv_heads,
            group,
            head_size,
            head_padded,
            sliding_window,
            bool(soft_cap) or alibi_slopes is not None,
            rows,
            tiling.keys,
            decode.rows,
            min_split,
        )
        kernels.attend[num_programs, num_splits](
            query,
            kv_cache,
            output,
            partials,
            query_start_loc,
            seq_lens,
            block_table,
            alibi_slopes,
            sinks,
            k_scale,
            v_scale,
            *batch,
            block_table.stride(0),
            *query.stride()[:2],
            *output_strides,
            *kv_cache.stride(),
            *constants,
            block_size,
            soft_cap,
            fp8_bits,
            tiling.head_chunk,
            tiling.peel,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
        )
        if num_splits > 1:
            query_len = 1 if serves == _SHORT else max(max_query_len, 1)
            kernels.merge_splits[num_programs, min(query_len * group, rows)](
                output,
                partials,
                query_start_loc,
                seq_lens,
                sinks,
                k_scale,
                v_scale,
                *batch,
                *output_strides,
                *constants,
                num_warps=max(1, head_padded // 128),
                num_stages=1,
            )


_operator = torch.library.custom_op(
    "platform_plugins::paged_attention", _launch, mutates_args=["output"]
)


def _check(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    output: torch.Tensor,
    block_table: torch.Tensor,
    scale: float,
) -> None:
    _, num_heads, head_size = query.shape
    _, num_kv_heads, _, entry_size = kv_cache.shape
    if query.dtype not in DTYPES or (
        kv_cache.dtype != query.dtype and kv_cache.dtype not in FP8_DTYPES
    ):
        raise ValueError(
            f"Cannot attend with {query.dtype} queries to a {kv_cache.dtype} cache. "
            f"Queries may be {DTYPES}, and the cache the same or {tuple(FP8_DTYPES)}."
        )
    if head_size > MAX_HEAD_SIZE:
        raise ValueError(f"Head size {head_size} is above {MAX_HEAD_SIZE}.")
    if (
        entry_size != 2 * head_size
        or num_heads % num_kv_heads
        or output.shape != query.shape
    ):
        raise ValueError(
            f"Query {tuple(query.shape)}, KV cache {tuple(kv_cache.shape)} and output "
            f"{tuple(output.shape)} do not have matching shapes."
        )
    if query.stride(2) != 1 or output.stride(2) != 1 or block_table.stride(1) != 1:
        raise ValueError(
            "The query, output and block table must be contiguous in their last axis."
        )
    if scale <= 0:
        raise ValueError(f"The softmax scale must be positive, not {scale}.")
