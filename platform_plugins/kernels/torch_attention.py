"""Paged attention in plain PyTorch, with scores, softmax and sums in fp32.

A step is planned once, as tiles that every layer then runs. A tile is a batch of
requests with the same number of queries and similar context lengths, so a decode
step costs a few calls for each layer whatever the number of requests.

A layer's cache is [num_blocks, num_kv_heads, block_size, 2 * head_size], K then V,
with any strides. Given a `value_cache` of the same shape and strides, it holds K alone,
and the rows of both may be padded past the head. Only slots that hold a request's own
tokens are ever read, so stale NaN elsewhere in the cache cannot reach an output.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from platform_plugins.kernels.attention_step import AttentionStep
from platform_plugins.kernels.upload import upload

# Bounds a tile's fp32 scores and its fp32 copy of K and V, to about 16 MiB each.
_TILE_ELEMENTS = 1 << 22
# A causal tile computes a triangle of scores only to mask it; short ones waste less.
_MAX_TILE_QUERIES = 128
_MIN_TILE_QUERIES = 16


class _Span(NamedTuple):
    """Consecutive queries of one request, and the keys that they can see."""

    request: int
    first_token: int
    first_position: int
    first_key: int
    num_keys: int


@dataclass(frozen=True)
class Tile:
    tokens: torch.Tensor | slice
    """[num_spans * num_queries] rows of the query and the output."""
    cache_rows: torch.Tensor
    """[num_spans * num_kv_heads * num_keys] rows of `_as_rows(kv_cache)`."""
    hidden: torch.Tensor | None
    """[num_spans, 1, 1, num_queries, num_keys]; None where every key is visible."""
    query_positions: torch.Tensor
    """[num_spans, num_queries]"""
    key_positions: torch.Tensor
    """[num_spans, num_keys]"""


@dataclass(frozen=True)
class AttentionPlan:
    tiles: list[Tile]
    written_tokens: torch.Tensor | None
    """Tokens that have a slot; None when all of them do."""
    written_rows: torch.Tensor
    """[num_written * num_kv_heads] rows of `_as_rows(kv_cache)`."""


def plan_step(
    step: AttentionStep,
    kv_cache: torch.Tensor,
    num_heads: int,
    sliding_window: int | None,
) -> AttentionPlan:
    """The plan that every layer of this kind shares for the step."""
    return step.planned(
        (AttentionPlan, kv_cache.shape, kv_cache.stride(), num_heads, sliding_window),
        lambda: _plan(step, kv_cache, num_heads, sliding_window),
    )


def _plan(
    step: AttentionStep,
    kv_cache: torch.Tensor,
    num_heads: int,
    sliding_window: int | None,
) -> AttentionPlan:
    """Plans causal attention for every cache with this one's shape and strides."""
    _, num_kv_heads, block_size, row_size = kv_cache.shape
    block_table, slots = step.block_table, step.slot_mapping
    groups: dict[tuple[int, int], list[_Span]] = defaultdict(list)
    for num_queries, span in _split_into_spans(step, num_heads, sliding_window):
        # Grouping by the power of two keeps padding under half of a tile.
        groups[num_queries, max(span.num_keys, 64).bit_length()].append(span)

    tiles = []
    for (num_queries, _), spans in groups.items():
        per_key = max(num_heads * num_queries, num_kv_heads * row_size)
        longest = max(span.num_keys for span in spans)
        batch = max(1, _TILE_ELEMENTS // (per_key * longest))
        tiles += [
            _plan_tile(
                spans[i : i + batch], num_queries, kv_cache, block_table, sliding_window
            )
            for i in range(0, len(spans), batch)
        ]

    written_tokens = None if step.all_have_slots else (slots >= 0).nonzero()[:, 0]
    slots = slots if written_tokens is None else slots[written_tokens]
    rows = _cache_rows(
        kv_cache, slots[:, None] // block_size, slots[:, None] % block_size
    )
    return AttentionPlan(tiles, written_tokens, rows)


def write_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    kv_cache: torch.Tensor,
    plan: AttentionPlan,
    value_cache: torch.Tensor | None = None,
) -> None:
    """Stores [num_tokens, num_kv_heads, head_size] keys and values in their slots."""
    if value_cache is None:
        writes = [(kv_cache, torch.cat((key, value), dim=-1))]
    else:
        padding = (0, kv_cache.shape[-1] - key.shape[-1])
        writes = [(kv_cache, pad(key, padding)), (value_cache, pad(value, padding))]
    for cache, entries in writes:
        if plan.written_tokens is not None:
            entries = entries[plan.written_tokens]
        rows = entries.flatten(0, 1).to(cache.dtype)
        _as_rows(cache).index_copy_(0, plan.written_rows, rows)


def paged_attention(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    output: torch.Tensor,
    plan: AttentionPlan,
    scale: float,
    soft_cap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    value_cache: torch.Tensor | None = None,
) -> None:
    """query, output: [num_tokens, num_heads, head_size]. Others: [num_heads]."""
    _, num_heads, head_size = query.shape
    num_kv_heads = kv_cache.shape[1]
    cache = _as_rows(kv_cache)
    for tile in plan.tiles:
        num_spans, num_queries = tile.query_positions.shape
        batch = num_spans * num_kv_heads
        # The heads that share a KV head become extra rows of one matmul.
        by_head = (num_spans, num_kv_heads, num_heads // num_kv_heads, num_queries, -1)

        # Raw scores can pass 65504 with every input well inside float16's range.
        entries = cache.index_select(0, tile.cache_rows).float()
        entries = entries.view(batch, -1, cache.shape[1])
        if value_cache is None:
            keys, values = entries.split(head_size, dim=-1)
        else:
            values = _as_rows(value_cache).index_select(0, tile.cache_rows)
            values = values.float().view_as(entries)[..., :head_size]
            keys = entries[..., :head_size]
        queries = query[tile.tokens].float().view(num_spans, num_queries, num_heads, -1)
        queries = queries.transpose(1, 2).reshape(batch, -1, head_size)
        scores = torch.bmm(queries, keys.transpose(1, 2)).mul_(scale)

        if soft_cap:
            scores.div_(soft_cap).tanh_().mul_(soft_cap)
        if alibi_slopes is not None:
            offsets = tile.key_positions[:, None, :] - tile.query_positions[:, :, None]
            slopes = alibi_slopes.view(num_kv_heads, -1, 1, 1)
            scores.view(by_head).add_(slopes * offsets[:, None, None])
        if tile.hidden is not None:
            scores.view(by_head).masked_fill_(tile.hidden, -torch.inf)

        weights = scores.softmax(dim=-1)
        if sinks is not None:
            # A sink is one more score in the softmax, with no value to add.
            total = scores.view(by_head).logsumexp(dim=-1, keepdim=True)
            kept = torch.sigmoid(total - sinks.float().view(num_kv_heads, -1, 1, 1))
            weights.view(by_head).mul_(kept)

        sums = torch.bmm(weights, values).view(num_spans, num_heads, num_queries, -1)
        output[tile.tokens] = sums.transpose(1, 2).flatten(0, 1).to(output.dtype)


def _split_into_spans(
    step: AttentionStep, num_heads: int, sliding_window: int | None
) -> Iterator[tuple[int, _Span]]:
    for request, seq_len in enumerate(step.seq_lens):
        start, end = step.query_start_loc[request : request + 2]
        reach = sliding_window or seq_len
        fitting = _TILE_ELEMENTS // (num_heads * max(1, min(reach, seq_len)))
        size = min(max(fitting, _MIN_TILE_QUERIES), _MAX_TILE_QUERIES)
        for token in range(start, end, size):
            num_queries = min(size, end - token)
            position = seq_len - (end - token)
            first_key = max(0, position - reach + 1)
            num_keys = position + num_queries - first_key
            yield num_queries, _Span(request, token, position, first_key, num_keys)


def _plan_tile(
    spans: list[_Span],
    num_queries: int,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    sliding_window: int | None,
) -> Tile:
    device, block_size = kv_cache.device, kv_cache.shape[2]
    columns = upload(spans, device).split(1, dim=1)
    requests, first_tokens, first_positions, first_keys, _ = columns
    longest = max(span.num_keys for span in spans)
    query_offsets = torch.arange(num_queries, device=device)
    query_positions = first_positions + query_offsets
    key_positions = first_keys + torch.arange(longest, device=device)

    # Padding rereads the span's last key: a zero weight times a stale NaN is NaN.
    read = torch.minimum(key_positions, query_positions[:, -1:])
    blocks = block_table[requests.expand_as(read), read // block_size]
    cache_rows = _cache_rows(kv_cache, blocks, read % block_size)

    hidden = None
    if num_queries > 1 or any(span.num_keys < longest for span in spans):
        keys, queries = key_positions[:, None, :], query_positions[:, :, None]
        hidden = keys > queries
        if sliding_window:
            hidden |= keys <= queries - sliding_window
        hidden = hidden[:, None, None]

    start = spans[0].first_token
    tokens: torch.Tensor | slice = slice(start, start + len(spans) * num_queries)
    if any(span.first_token != start + i * num_queries for i, span in enumerate(spans)):
        tokens = (first_tokens + query_offsets).flatten()
    return Tile(tokens, cache_rows, hidden, query_positions, key_positions)


def _as_rows(kv_cache: torch.Tensor) -> torch.Tensor:
    """The cache's memory as a matrix with one row for each slot and KV head."""
    row_size = kv_cache.shape[-1]
    (blocks, heads, slots, _), strides = kv_cache.shape, kv_cache.stride()
    last = (
        (blocks - 1) * strides[0] + (heads - 1) * strides[1] + (slots - 1) * strides[2]
    )
    return kv_cache.as_strided((last // row_size + 1, row_size), (row_size, 1))


def _cache_rows(
    kv_cache: torch.Tensor, blocks: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    """Rows of `_as_rows` for [a, b] slots, in the order [a, num_kv_heads, b]."""
    row_size = kv_cache.shape[-1]
    if any(stride % row_size for stride in kv_cache.stride()[:3]):
        raise ValueError(
            f"KV cache strides {kv_cache.stride()} are not multiples of a slot's "
            f"{row_size} values, which the PyTorch attention kernel needs."
        )
    per_block, per_head, per_slot = (s // row_size for s in kv_cache.stride()[:3])
    heads = torch.arange(kv_cache.shape[1], device=kv_cache.device) * per_head
    slots = blocks.long() * per_block + offsets * per_slot
    return (slots[:, None, :] + heads[:, None]).flatten()
