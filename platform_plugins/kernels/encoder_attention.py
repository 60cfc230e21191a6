"""Attention in which every token sees its whole request, with no cache."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import torch

# Bounds the scores held at once, to 64 MiB in fp32.
_TILE_ELEMENTS = 1 << 24


def encoder_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output: torch.Tensor,
    query_start_loc: Sequence[int],
    scale: float,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
) -> None:
    """All four tensors are [num_tokens, heads, head_size]. Requests of equal length
    share a matmul. Nothing is padded, so one request's NaN cannot reach another."""
    num_heads, num_kv_heads, device = query.shape[1], key.shape[1], query.device
    by_length = defaultdict(list)
    for start, end in pairwise(query_start_loc):
        if end > start:
            by_length[end - start].append(start)
    for length, starts in by_length.items():
        positions = torch.arange(length, device=device)
        rows = torch.tensor(starts).to(device)[:, None] + positions
        keys, values = key[rows].float(), value[rows].float()
        step = max(1, _TILE_ELEMENTS // (rows.numel() * num_heads))
        for first in range(0, length, step):
            tile = rows[:, first : first + step]
            queries = query[tile].float().unflatten(2, (num_kv_heads, -1))
            scores = torch.einsum("bqhgd,bkhd->bhgqk", queries, keys) * scale
            if soft_cap:
                scores = (scores / soft_cap).tanh() * soft_cap
            distances = (positions[first : first + step, None] - positions).abs()
            if alibi_slopes is not None:
                scores -= alibi_slopes.view(num_kv_heads, -1, 1, 1) * distances
            if sliding_window:
                scores.masked_fill_(distances >= sliding_window, -torch.inf)
            sums = torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(dim=-1), values)
            output[tile] = sums.flatten(2, 3).to(output.dtype)
