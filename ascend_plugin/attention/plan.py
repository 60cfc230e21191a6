"""Turns a step into the fused operator's arguments, once for all layers of a kind."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ascend_plugin.attention.limits import (
    BLOCK_SIZE,
    MASK_SIZE,
    MAX_DECODE_CONTEXT,
    MAX_REQUESTS,
)
from platform_plugins.kernels.attention_step import AttentionStep
from platform_plugins.kernels.upload import upload
from platform_plugins.log import get_logger

logger = get_logger(__name__)

# Values of `sparse_mode`. The last two align the last query with the last key.
_GIVEN_MASK, _CAUSAL, _BAND = 0, 3, 4


class _Request(NamedTuple):
    row: int
    first_token: int
    num_queries: int
    first_block: int
    """Those before it are behind the window, and vLLM may have taken them back."""
    num_keys: int
    """Counted from the start of `first_block`."""

    @property
    def num_blocks(self) -> int:
        return -(-self.num_keys // BLOCK_SIZE)


@dataclass(frozen=True)
class Launch:
    tokens: slice
    block_table: torch.Tensor
    mask: torch.Tensor
    arguments: dict[str, Any]
    """The operator's keywords for the layout, the lengths and the kind of mask."""

    @property
    def own_tensors(self) -> tuple[torch.Tensor, ...]:
        """Those that the step may free. The causal mask lives on."""
        if self.arguments["sparse_mode"] == _GIVEN_MASK:
            return self.block_table, self.mask
        return (self.block_table,)


@dataclass(frozen=True)
class FusedPlan:
    launches: list[Launch]
    written_tokens: torch.Tensor | slice
    slots: torch.Tensor
    """One for each of `written_tokens`; never -1, which the operator forbids."""


def plan_fused(
    step: AttentionStep, num_blocks: int, sliding_window: int | None
) -> FusedPlan | None:
    """None where a request decodes after more context than the operator takes."""
    requests = list(_requests(step, sliding_window))
    if any(r.num_queries == 1 and r.num_keys > MAX_DECODE_CONTEXT for r in requests):
        return None
    launches = [
        _plan_launch(batch, step.block_table, sliding_window)
        for batch in _batches(requests, num_blocks)
    ]
    if len(launches) > 1:
        _log_split()
    written: torch.Tensor | slice = slice(step.num_actual_tokens)
    if not step.all_have_slots:
        written = (step.slot_mapping >= 0).nonzero()[:, 0]
    return FusedPlan(launches, written, step.slot_mapping[written].contiguous())


def _requests(step: AttentionStep, sliding_window: int | None) -> Iterator[_Request]:
    for row, (start, end) in enumerate(pairwise(step.query_start_loc)):
        if end > start:
            seq_len, num_queries = step.seq_lens[row], end - start
            first_key = seq_len - num_queries + 1 - (sliding_window or seq_len)
            first_block = max(0, first_key) // BLOCK_SIZE
            num_keys = seq_len - first_block * BLOCK_SIZE
            yield _Request(row, start, num_queries, first_block, num_keys)


def _batches(requests: list[_Request], num_blocks: int) -> Iterator[list[_Request]]:
    """A launch may name no more blocks than the cache has, counting repeats."""
    batch: list[_Request] = []
    named = 0
    for request in requests:
        named += request.num_blocks
        if batch and (named > num_blocks or len(batch) == MAX_REQUESTS):
            yield batch
            batch, named = [], request.num_blocks
        batch.append(request)
    if batch:
        yield batch


def _plan_launch(
    requests: list[_Request], block_table: torch.Tensor, sliding_window: int | None
) -> Launch:
    device, start = block_table.device, requests[0].first_token
    ends = [r.first_token + r.num_queries - start for r in requests]
    table = _visible_blocks(requests, block_table)
    num_keys = [request.num_keys for request in requests]
    mask = _causal_mask(device)
    arguments: dict[str, Any] = {"input_layout": "TND", "actual_seq_lengths": ends}
    if sliding_window is None or max(num_keys) <= sliding_window:
        arguments |= {"sparse_mode": _CAUSAL}
    elif ends[-1] > len(requests):
        # A window counts the query's own token, and `pre_tokens` does not.
        reach = sliding_window - 1
        arguments |= {"sparse_mode": _BAND, "pre_tokens": reach, "next_tokens": 0}
    else:
        # With one query for each request the band is documented as ignored, and TND
        # takes no mask of our own.
        arguments = {"input_layout": "BSH", "sparse_mode": _GIVEN_MASK}
        lengths = upload(num_keys, device).view(-1, 1, 1, 1)
        keys = torch.arange(table.shape[1] * BLOCK_SIZE, device=device)
        mask = (keys < lengths - sliding_window) | (keys >= lengths)
    arguments["actual_seq_lengths_kv"] = num_keys
    return Launch(slice(start, start + ends[-1]), table, mask, arguments)


def _visible_blocks(
    requests: list[_Request], block_table: torch.Tensor
) -> torch.Tensor:
    """A row for each request, beginning at its `first_block`."""
    first, last = requests[0].row, requests[-1].row
    if last - first < len(requests) and not any(r.first_block for r in requests):
        return block_table[first : last + 1].contiguous()
    device, num_columns = block_table.device, block_table.shape[1]
    rows = upload([request.row for request in requests], device)[:, None]
    firsts = upload([request.first_block for request in requests], device)[:, None]
    width = max(request.num_blocks for request in requests)
    columns = (firsts + torch.arange(width, device=device)).clamp_(max=num_columns - 1)
    return block_table[rows.expand_as(columns), columns].contiguous()


@cache
def _causal_mask(device: torch.device) -> torch.Tensor:
    """1 hides a key."""
    ones = torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.int8, device="cpu")
    return ones.triu(1).to(device)


@cache  # once, not once for each step
def _log_split() -> None:
    logger.info(
        "Attention takes several launches in a step with over %d requests, or whose "
        "contexts add up to more than the KV cache, as shared prefixes can.",
        MAX_REQUESTS,
    )
