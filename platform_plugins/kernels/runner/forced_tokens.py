"""Features that decide the next token for the model: thinking budgets and traces."""

import torch
from torch import Tensor

from platform_plugins.kernels.runner.host import upper_bound
from platform_plugins.kernels.runner.indexing import arange, read_history, read_rows

# Beats any real logit, and stays finite through temperature and softmax.
_FORCED_LOGIT = 1.0e9


def _find_last(marker: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
    """`[n]`: the position where `marker` last starts in `[n, k]` tokens, or -1."""
    padded = torch.nn.functional.pad(tokens, (0, marker.shape[0] - 1), value=-1)
    found = (padded.unfold(1, marker.shape[0], 1) == marker).all(2)
    return torch.where(found, positions, -1).amax(1)


def apply_thinking_budget(
    logits: Tensor,
    req_ids: Tensor,
    expanded_idx_mapping: Tensor,
    thinking_token_budget: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    cached_last_start: Tensor,
    cached_last_end: Tensor,
    cached_scan_pos: Tensor,
    reasoning_start_token_ids: Tensor,
    natural_reasoning_end_token_ids: Tensor,
    reasoning_end_token_ids: Tensor,
) -> None:
    """Force the next token of the end marker on rows that have spent their budget.

    `req_ids` is the batch's `idx_mapping`, and a negative budget means none. The
    `[max_num_reqs]` caches hold where the committed tokens last opened and closed
    their reasoning, and where to resume looking.
    """
    markers = (reasoning_start_token_ids, natural_reasoning_end_token_ids)
    caches = (cached_last_start, cached_last_end)
    overlap = max(marker.shape[0] for marker in markers) - 1

    # Bring the caches up to date with the committed tokens.
    committed = total_len[req_ids]
    scan_pos = cached_scan_pos[req_ids]
    is_current = scan_pos <= committed
    has_budget = thinking_token_budget[req_ids] >= 0
    scan_from = torch.where(has_budget, scan_pos * is_current, committed)
    width = upper_bound(committed - scan_from, all_token_ids.shape[1])
    positions = scan_from.unsqueeze(1) + arange(max(width, 1), logits)
    tokens = read_rows(all_token_ids, req_ids.unsqueeze(1), positions)
    tokens.masked_fill_(positions >= committed.unsqueeze(1), -1)
    for marker, cache in zip(markers, caches, strict=True):
        known = torch.where(is_current | ~has_budget, cache[req_ids], -1)
        cache[req_ids] = known.maximum(_find_last(marker, tokens, positions).int())
    resume_from = (committed - overlap).clamp_(min=0)
    cached_scan_pos[req_ids] = torch.where(has_budget, resume_from, scan_pos)

    # Each row also sees the drafts before it, where a marker may start or finish.
    req = expanded_idx_mapping
    end_len = reasoning_end_token_ids.shape[0]
    max_num_drafts = upper_bound(expanded_local_pos, logits.shape[0] - 1)
    width = max(overlap + max_num_drafts, end_len)
    seq_len = total_len[req] + expanded_local_pos
    positions = seq_len.unsqueeze(1) - width + arange(width, logits)
    tail = read_history(
        positions, req, expanded_local_pos, all_token_ids, total_len, input_ids
    )
    last_start, last_end = (
        cache[req].maximum(_find_last(marker, tail, positions))
        for marker, cache in zip(markers, caches, strict=True)
    )
    budget = thinking_token_budget[req]
    spent = seq_len - last_start - reasoning_start_token_ids.shape[0]
    is_forced = (budget >= 0) & (last_start > last_end) & (spent >= budget)

    # Carry on from the longest part of the end marker that is already written.
    num_written = torch.zeros_like(req)
    for length in range(1, end_len):
        written = (tail[:, -length:] == reasoning_end_token_ids[:length]).all(1)
        num_written.masked_fill_(written, length)
    forced = (arange(logits.shape[0], logits), reasoning_end_token_ids[num_written])
    logits[forced] = logits[forced].masked_fill_(is_forced, _FORCED_LOGIT)


def _upcoming_trace(
    num_steps: int,
    idx_mapping: Tensor,
    trace_token_ids: Tensor,
    trace_len: Tensor,
    total_len: Tensor,
    prompt_len: Tensor,
) -> tuple[Tensor, Tensor]:
    """The next `[num_reqs, num_steps]` tokens of each trace, and which exist."""
    req = idx_mapping.unsqueeze(1)
    num_output = total_len[req] - prompt_len[req]
    step = num_output + arange(num_steps, req)
    exists = (req >= 0) & (num_output >= 0) & (step < trace_len[req])
    return read_rows(trace_token_ids, req, step), exists


def apply_trace_tokens(
    sampled: Tensor,
    idx_mapping: Tensor,
    trace_token_ids: Tensor,
    trace_len: Tensor,
    total_len: Tensor,
    prompt_len: Tensor,
) -> None:
    """Overwrite `[num_reqs]` `sampled` wherever a request still has a trace."""
    tokens, exists = _upcoming_trace(
        1, idx_mapping, trace_token_ids, trace_len, total_len, prompt_len
    )
    sampled.copy_(torch.where(exists[:, 0], tokens[:, 0], sampled))


def apply_trace_tokens_to_verified(
    sampled: Tensor,
    num_sampled: Tensor,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    trace_token_ids: Tensor,
    trace_len: Tensor,
    total_len: Tensor,
    prompt_len: Tensor,
) -> None:
    """Replace `rejection_sample`'s results by the trace, as far as drafts follow it."""
    num_steps = sampled.shape[1]
    tokens, exists = _upcoming_trace(
        num_steps, idx_mapping, trace_token_ids, trace_len, total_len, prompt_len
    )
    row = cu_num_logits[:-1].unsqueeze(1) + arange(num_steps, sampled)
    fed = draft_sampled[row.clamp(max=draft_sampled.shape[0] - 1)]
    stops = ~exists | (row >= cu_num_logits[1:].unsqueeze(1))
    stops[:, 1:] |= fed[:, 1:] != tokens[:, :-1]
    replayed = stops.cumsum(1) == 0
    sampled.copy_(torch.where(replayed, tokens, sampled))
    num_sampled.copy_(torch.where(replayed[:, 0], replayed.sum(1), num_sampled))
