"""What a request can ask to know about `[num_logits, vocab_size]` logits."""

import torch
from torch import Tensor

from platform_plugins.kernels.runner.host import on_host
from platform_plugins.kernels.runner.indexing import (
    arange,
    locate,
    pack_bits,
    read_rows,
)


def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    """`[num_logits, k]` float32 log-probabilities of `[num_logits, k]` tokens."""
    return logits.log_softmax(1, dtype=torch.float32).gather(1, token_ids.long())


def compute_ranks(logits: Tensor, token_ids: Tensor) -> Tensor:
    """`[num_logits]`: how many tokens score at least as high as each row's."""
    chosen = logits.gather(1, token_ids.long().unsqueeze(1))
    return (logits >= chosen).sum(1, dtype=torch.int32)


def fill_logprob_token_ids(
    out_token_ids: Tensor,
    _out_token_ids_stride: int,
    out_valid: Tensor,
    _out_valid_stride: int,
    sampled_token_ids: Tensor,
    topk_token_ids: Tensor,
    _topk_stride: int,
    expanded_idx_mapping: Tensor,
    num_requested: Tensor,
    requested_token_ids: Tensor,
    _requested_stride: int,
    **launch: int,
) -> None:
    """List each row's sampled token, then those requested or else its top ones.

    The outputs are `[num_logits, 1 + k]` and arrive zeroed. `topk_token_ids` is
    `[num_logits, num_topk]`, and is not read if `num_topk` is 0.
    """
    req, num_topk = expanded_idx_mapping.unsqueeze(1), launch["NUM_TOPK"]
    column = arange(out_token_ids.shape[1] - 1, req)
    count = num_requested[req]
    tokens = read_rows(requested_token_ids, req, column)
    if num_topk:
        top = topk_token_ids[:, column.clamp(max=num_topk - 1)]
        tokens = torch.where(count > 0, tokens, top)
    valid = column < torch.where(count > 0, count, num_topk)
    out_token_ids[:, 0] = sampled_token_ids
    out_token_ids[:, 1:] = tokens * valid
    out_valid[:, 0] = True
    out_valid[:, 1:] = valid


def get_prompt_logprobs_token_ids(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    """`[num_tokens]` int64: the token that follows each scheduled one."""
    row, offset = locate(query_start_loc[: idx_mapping.shape[0] + 1], num_tokens)
    req = idx_mapping[row]
    return read_rows(all_token_ids, req, num_computed_tokens[req] + offset + 1).long()


def compact_sampling_mask(
    logits: Tensor,
    cu_num_logits: Tensor,
    num_sampled_tokens: Tensor,
    max_num_kept: int,
    rows_per_request: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens with finite logits, in the rows that produced a sampled token.

    With `n = num_reqs * rows_per_request`, returns the first of their ids
    (`[n, max_num_kept]` int32), a bit for each token id (uint8, lowest bit first) and
    their number (`[n]` int32, 0 for a row that produced no token).
    """
    num_reqs = num_sampled_tokens.shape[0]
    slot = arange(rows_per_request, logits)
    is_sampled = slot < num_sampled_tokens.unsqueeze(1)
    rows = (cu_num_logits[:num_reqs].unsqueeze(1) + slot) * is_sampled
    kept = logits.isfinite()[rows.flatten()] & is_sampled.view(-1, 1)
    running = kept.cumsum(1, dtype=torch.int32)
    nth = arange(max_num_kept, logits).int().repeat(kept.shape[0], 1)
    if on_host(logits):
        token_ids = torch.searchsorted(running, nth, right=True, out_int32=True)
    else:  # each kept token goes to its place, and the others to a spare column
        place = torch.where(kept, running - 1, max_num_kept).clamp_(max=max_num_kept)
        ids = arange(logits.shape[1], logits).int().expand_as(place)
        token_ids = nth.new_full((len(nth), max_num_kept + 1), logits.shape[1])
        token_ids = token_ids.scatter_(1, place.long(), ids)[:, :-1].contiguous()
    return token_ids, pack_bits(kept, torch.uint8), running[:, -1].contiguous()
