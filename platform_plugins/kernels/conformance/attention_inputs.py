"""Turns a paged-attention case into tensors, and computes the answer in float64."""

from dataclasses import dataclass, fields
from itertools import accumulate

import torch

from platform_plugins.kernels.attention_step import AttentionStep
from platform_plugins.kernels.conformance.attention_cases import Case, Requests
from platform_plugins.kernels.conformance.runner import Unsupported

_K_SCALE, _V_SCALE = 0.375, 1.75


@dataclass(frozen=True)
class Inputs:
    query: torch.Tensor
    kv_cache: torch.Tensor
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    max_query_len: int
    scale: float
    sliding_window: int | None = None
    soft_cap: float | None = None
    alibi_slopes: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None

    def step(self, slots: torch.Tensor | None = None) -> AttentionStep:
        """By default it has no slots to write, since the cache is already written."""
        starts, seq_lens = self.query_start_loc.tolist(), self.seq_lens.tolist()
        slots = self.seq_lens.new_empty(0) if slots is None else slots
        return AttentionStep(
            starts[-1], starts, seq_lens, self.block_table, slots, True
        )

    def slots(self) -> torch.Tensor:
        """Of the new tokens, on the host."""
        starts, lengths = self.query_start_loc.cpu(), self.seq_lens.cpu()
        counts, size = starts.diff(), self.kv_cache.shape[2]
        requests = torch.arange(len(lengths)).repeat_interleave(counts)
        positions = torch.arange(len(requests)) + (lengths - starts[1:])[requests]
        blocks = self.block_table.cpu()[requests, positions // size]
        return blocks * size + positions % size

    def copy_(self, other: "Inputs") -> None:
        for field in fields(self):
            if isinstance(tensor := getattr(self, field.name), torch.Tensor):
                tensor.copy_(getattr(other, field.name))


def build(
    case: Case,
    dtype: torch.dtype,
    device: torch.device,
    requests: Requests | None = None,
) -> tuple[Inputs, torch.Tensor]:
    """The inputs and the expected output. `requests` go into the case's own shapes."""
    requests = requests or case.requests
    random = torch.Generator().manual_seed(0)
    size, cache_dtype = case.block_size, case.cache_dtype or dtype
    counts = [-(-total // size) for _, total in case.requests]
    free = (torch.randperm(sum(counts), generator=random) + 1).int()
    table = torch.zeros(len(requests), max(counts) + 1, dtype=torch.int32)
    shape = (len(free) + 1, size, case.num_kv_heads, 2 * case.head_size)
    cache = torch.full(shape, case.stale, dtype=torch.float32)
    # As in a model, the query is a slice of a wider projection.
    wider = (case.num_tokens, case.num_heads + 2, case.head_size)
    projection = torch.full(wider, case.stale, dtype=dtype)
    slopes = torch.linspace(0.01, 0.3, case.num_heads) if case.alibi else None
    sinks = torch.arange(case.num_heads) % 8 - 1.0 if case.sinks else None

    starts, expected = [0, *accumulate(new for new, _ in requests)], []
    for index, (new, total) in enumerate(requests):
        query, entries = _draw(case, index, new, total, random)
        query, entries = query.to(dtype), entries.to(cache_dtype).float()
        projection[starts[index] : starts[index + 1], : case.num_heads] = query
        first = max(0, total - new + 1 - (case.sliding_window or total + 1)) // size
        count = max(0, -(-total // size) - first)
        table[index, first : first + count], free = free[:count], free[count:]
        kept = torch.arange(min(first * size, total), total)
        cache[table[index, kept // size], kept % size] = entries[kept]
        expected.append(_reference(case, query, entries, slopes, sinks))

    def scalar(value: float) -> torch.Tensor | None:
        return torch.tensor([value]).float().to(device) if case.cache_dtype else None

    inputs = Inputs(
        projection.to(device)[:, : case.num_heads],
        _lay_out(case, cache.to(cache_dtype), device),
        torch.tensor(starts, dtype=torch.int32).to(device),
        torch.tensor([total for _, total in requests], dtype=torch.int32).to(device),
        table.to(device),
        case.max_query_len or max(new for new, _ in case.requests),
        case.head_size**-0.5,
        case.sliding_window,
        case.soft_cap,
        None if slopes is None else slopes.to(device),
        None if sinks is None else sinks.to(device),
        scalar(_K_SCALE),
        scalar(_V_SCALE),
    )
    return inputs, torch.cat(expected)


def _draw(
    case: Case, index: int, new: int, total: int, random: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """One request's queries, and its keys and values side by side."""
    query = torch.randn(new, case.num_heads, case.head_size, generator=random)
    shape = (total, case.num_kv_heads, case.head_size)
    keys, values = (torch.randn(shape, generator=random) for _ in range(2))
    if case.values == "large scores":
        # Whole numbers and a shared offset: fp32 is exact, and no key stands out.
        query, keys = query.round(), keys.round()
        query[..., 0], keys[..., 0] = 512, 1024
    elif case.values == "extreme scores":
        query, keys = query * 12_000, keys * 12_000
    elif case.values == "large values":
        query, values = query / 8, 60_000 - 2_000 * values.abs()
    elif case.values == "saturating":
        query[..., 0] = 200
        keys[..., 0] = keys[..., 0].sign() * 25 * case.head_size**0.5
    elif case.values == "nan" and new and index < 3:
        (query, keys, values)[index][0, 0, 3] = torch.nan
    return query, torch.cat((keys, values), dim=-1)


def _lay_out(case: Case, cache: torch.Tensor, device: torch.device) -> torch.Tensor:
    cache = cache.to(device).transpose(1, 2)
    if case.layout == "heads first":
        return cache.contiguous()
    if case.layout == "far apart":
        stride = (2**31 // (len(cache) - 1) // cache.stride(0) + 1) * cache.stride(0)
        strides = (stride, *cache.stride()[1:])
        try:
            spread = torch.empty_strided(
                cache.shape, strides, dtype=cache.dtype, device=device
            )
        except RuntimeError as error:  # the CPU allocator has no narrower type
            raise Unsupported("too little free memory for a 4 GiB cache") from error
        return spread.copy_(cache)
    return cache


def _reference(
    case: Case,
    query: torch.Tensor,
    entries: torch.Tensor,
    slopes: torch.Tensor | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """The definition, densely: [new, num_heads, head_size] in float64."""
    new, total = len(query), len(entries)
    group = case.num_heads // case.num_kv_heads
    keys, values = entries.double().chunk(2, dim=-1)
    if case.cache_dtype:
        keys, values = keys * _K_SCALE, values * _V_SCALE
    by_group = (case.num_kv_heads, group)
    queries = query.double().unflatten(1, by_group) * case.head_size**-0.5
    scores = torch.einsum("qhgd,khd->hgqk", queries, keys).flatten(0, 1)
    if case.soft_cap:
        scores = case.soft_cap * torch.tanh(scores / case.soft_cap)
    distance = torch.arange(total - new, total)[:, None] - torch.arange(total)
    if slopes is not None:
        scores -= slopes.double()[:, None, None] * distance
    hidden = (distance < 0) | (distance >= (case.sliding_window or total))
    scores.masked_fill_(hidden, -torch.inf)
    if sinks is not None:
        column = sinks.double()[:, None, None].expand(-1, new, 1)
        scores = torch.cat((scores, column), dim=-1)
    weights = scores.softmax(dim=-1)[..., :total]
    weights[:, hidden.all(dim=-1)] = 0
    weights = weights.unflatten(0, by_group)
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)
