"""Build a step's inputs from request state, and commit its outputs to that state."""

import torch
from torch import Tensor

from platform_plugins.kernels.runner.host import (
    batch_only_decodes,
    known_all,
    upper_bound,
)
from platform_plugins.kernels.runner.indexing import (
    arange,
    locate,
    masked_put,
    read_rows,
)


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """Copy the scheduled tokens of prefilling requests to `input_ids`.

    `next_prefill_tokens` (`[num_lookahead, max_num_reqs]`) gets the tokens that
    follow them, or 0 past the end of the prefill.
    """
    cu_lens = query_start_loc[: idx_mapping.shape[0] + 1]
    query_len = cu_lens.diff()
    computed = num_computed_tokens[idx_mapping]
    end = prefill_len[idx_mapping]
    is_prefill = computed < end

    size = upper_bound(cu_lens, input_ids.shape[0])
    row, offset = locate(cu_lens, size)
    tokens = read_rows(all_token_ids, idx_mapping[row], computed[row] + offset)
    scheduled = is_prefill[row] & (offset < query_len[row])
    input_ids[:size] = torch.where(scheduled, tokens, input_ids[:size])

    lookahead = arange(next_prefill_tokens.shape[0], row).unsqueeze(1)
    ahead = computed + query_len + lookahead
    tokens = read_rows(all_token_ids, idx_mapping, ahead) * (ahead < end)
    next_prefill_tokens[:, idx_mapping] = torch.where(
        is_prefill, tokens, next_prefill_tokens[:, idx_mapping]
    )


def prepare_pos_seq_lens(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    """Fill the batch's part of `pos`, and all of `seq_lens` (0 past the batch)."""
    num_reqs = idx_mapping.shape[0]
    computed = num_computed_tokens[idx_mapping]
    seq_lens.zero_()
    if batch_only_decodes.get():
        torch.add(computed, 1, out=seq_lens[:num_reqs])
        pos[:num_reqs] = computed
        return
    cu_lens = query_start_loc[: num_reqs + 1]
    query_len = cu_lens.diff()
    torch.add(computed, query_len, out=seq_lens[:num_reqs])

    size = upper_bound(cu_lens, pos.shape[0])
    if size == num_reqs:
        pos[:size] = computed
        return
    row, offset = locate(cu_lens, size)
    scheduled = offset < query_len[row]
    pos[:size] = torch.where(scheduled, computed[row] + offset, pos[:size])


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    """End each decoding request's `input_ids` with its last token and its drafts.

    `last_sampled_tokens` is `[max_num_reqs, 1]` and `draft_tokens` is
    `[max_num_reqs, num_speculative_steps]`. Returns the `[num_logits]` int64 indices
    of the tokens that need logits.
    """
    num_reqs = idx_mapping.shape[0]
    tokens = last_sampled_tokens.view(-1)[idx_mapping]
    if batch_only_decodes.get():
        input_ids[:num_reqs] = tokens
        return arange(num_reqs, input_ids)
    query_end = query_start_loc[1 : num_reqs + 1]
    num_generated = seq_lens[:num_reqs] - prefill_len[idx_mapping]

    if num_logits == num_reqs and num_new_sampled_tokens == 1:
        logits_indices = query_end.long() - 1
        write = num_generated > 0
    else:
        cu_num_logits = cu_num_logits[: num_reqs + 1]
        row, offset = locate(cu_num_logits, num_logits)
        from_end = cu_num_logits.diff()[row] - offset
        logits_indices = query_end[row] - from_end
        draft = offset - num_new_sampled_tokens
        is_draft = draft >= 0
        # The row before the drafts may still be the prompt's last token.
        write = num_generated[row] >= torch.where(is_draft, 1, from_end)
        tokens = tokens[row]
        if draft_tokens.shape[1] > 0:
            # The runner stores -1 for a draft that was not proposed. An embedding
            # raises on that, while token 0 is just a draft that will be rejected.
            drafts = read_rows(draft_tokens, idx_mapping[row], draft).clamp_(min=0)
            tokens = torch.where(is_draft, drafts, tokens)

    input_ids[logits_indices] = torch.where(
        write, tokens.to(input_ids.dtype), input_ids[logits_indices]
    )
    return logits_indices


def expand_idx_mapping(
    idx_mapping: Tensor,
    total_num_logits: int,
    cu_num_logits: Tensor,
    max_expand_len: int,
) -> tuple[Tensor, Tensor]:
    """`expanded_idx_mapping` and `expanded_local_pos`, both `[num_logits]`."""
    row, offset = locate(cu_num_logits[: idx_mapping.shape[0] + 1], total_num_logits)
    return idx_mapping[row], offset.int()


def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    single_token: bool = False,
) -> tuple[Tensor, Tensor]:
    """Both `[num_reqs]` counts, 0 in mid-prefill. Updates `num_sampled` in place.

    With `single_token`, `num_sampled` arrives uninitialised and counts as 1.
    """
    if single_token:
        num_sampled.fill_(1)
    if batch_only_decodes.get():
        return num_sampled, torch.zeros_like(num_sampled)
    num_reqs = idx_mapping.shape[0]
    prefilled = seq_lens[:num_reqs] >= prefill_len[idx_mapping]
    num_rejected = cu_num_logits[: num_reqs + 1].diff() - num_sampled
    return num_sampled.mul_(prefilled), num_rejected.mul_(prefilled)


def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> None:
    """Append each request's first `num_sampled` of `sampled_tokens` to its state.

    `sampled_tokens` is `[num_reqs, k]`, `output_bin_counts` is
    `[max_num_reqs, vocab_size]` and `all_token_ids` is
    `[max_num_reqs, max_model_len]`. A negative `idx_mapping` entry skips its row.
    """
    num_reqs = idx_mapping.shape[0]
    req, num_sampled = idx_mapping, num_sampled[:num_reqs]
    if only_decodes := batch_only_decodes.get():
        num_computed_tokens.index_add_(0, req, num_sampled)
    else:
        is_live = idx_mapping >= 0
        req, num_sampled = idx_mapping.clamp(min=0), num_sampled * is_live
        advance = -num_rejected[:num_reqs]
        if query_start_loc is not None:
            advance += query_start_loc[: num_reqs + 1].diff()
        num_computed_tokens.index_add_(0, req, advance * is_live)

    if draft_tokens is not None:
        assert draft_tokens_out is not None
        drafts = draft_tokens[:num_reqs]
        masked_put(draft_tokens_out, (req,), drafts, idx_mapping.unsqueeze(1) >= 0)

    start = total_len[req]
    total_len.index_add_(0, req, num_sampled)
    last_sampled_tokens = last_sampled_tokens.view(-1)
    max_model_len = all_token_ids.shape[1]

    if only_decodes or known_all((num_sampled == 1) & (start < max_model_len)):
        token = sampled_tokens[:num_reqs, 0]
        last_sampled_tokens[req] = token
        all_token_ids[req, start] = token.to(all_token_ids.dtype)
        if output_bin_counts is not None:
            output_bin_counts.index_put_((req, token), num_sampled, accumulate=True)
        return

    last = read_rows(sampled_tokens, arange(num_reqs, req), num_sampled - 1)
    masked_put(last_sampled_tokens, (req,), last, num_sampled > 0)

    req = req.unsqueeze(1)
    step = arange(sampled_tokens.shape[1], req)
    is_sampled = step < num_sampled.unsqueeze(1)
    tokens = sampled_tokens[:num_reqs] * is_sampled
    pos = start.unsqueeze(1) + step
    # Accepted drafts can run past the end of the row; the scheduler drops those.
    fits = is_sampled & (pos < max_model_len)
    masked_put(all_token_ids, (req, pos.clamp(max=max_model_len - 1)), tokens, fits)
    if output_bin_counts is not None:
        counts = is_sampled.to(output_bin_counts.dtype)
        index = req.expand_as(tokens), tokens
        output_bin_counts.index_put_(index, counts, accumulate=True)


def post_update_num_computed_tokens(
    idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    """Count each request's scheduled tokens as computed."""
    query_len = query_start_loc[: idx_mapping.shape[0] + 1].diff()
    num_computed_tokens.index_add_(0, idx_mapping, query_len)
