"""In-place edits to `[num_logits, vocab_size]` logits from request parameters."""

import torch
from torch import Tensor

from platform_plugins.kernels.runner.host import covering, on_host, upper_bound
from platform_plugins.kernels.runner.indexing import (
    arange,
    count_reached,
    pack_bits,
    read_history,
    read_leading,
    token_mask,
    unpack_bits,
)


def apply_grammar_bitmask(
    logits: Tensor,
    mapping: Tensor,
    cu_num_logits: Tensor,
    bitmask: Tensor,
    mask_stride: int,
) -> None:
    """Mask the tokens whose bit is clear in `[num_masks, num_words]` `bitmask`.

    `mapping` is `[num_masks]`: `batch index * mask_stride + local position`. A mask
    for a position that has no logits row is ignored.
    """
    num_logits, vocab_size = logits.shape
    req = mapping // mask_stride
    row = cu_num_logits[req] + mapping % mask_stride
    banned = bitmask.new_zeros(num_logits + 1, bitmask.shape[1])
    banned[torch.where(row < cu_num_logits[req + 1], row, num_logits)] = bitmask ^ -1
    banned = banned[:num_logits]
    rows = covering((banned != 0).any(1))
    mask = unpack_bits(banned[rows], vocab_size)
    logits[rows] = logits[rows].masked_fill_(mask, -torch.inf)


def _leading(table: Tensor, req: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Rows `req` of `table`, and which entries are among the first `counts`."""
    width = upper_bound(counts, table.shape[1])
    return read_leading(table, req, width), arange(width, table) < counts.unsqueeze(1)


def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    pos: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool = False,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens`, in that order.

    Each table is `[max_num_reqs, capacity]`, with a `[max_num_reqs]` count.
    """
    req = expanded_idx_mapping
    vocab_size = logits.shape[1]

    num_allowed = num_allowed_token_ids[req]
    token_ids, valid = _leading(allowed_token_ids, req, num_allowed)
    if valid.numel():
        banned = ~token_mask(token_ids, valid, vocab_size)
        logits.masked_fill_(banned & (num_allowed > 0).unsqueeze(1), -torch.inf)

    token_ids, valid = _leading(logit_bias_token_ids, req, num_logit_bias[req])
    if valid.numel():
        valid &= (token_ids >= 0) & (token_ids < vocab_size)
        bias = torch.where(valid, read_leading(logit_bias, req, valid.shape[1]), 0)
        logits.scatter_add_(1, (token_ids * valid).long(), bias.to(logits.dtype))

    num_stops = num_stop_token_ids[req] * (pos + 1 < min_lens[req])
    token_ids, valid = _leading(stop_token_ids, req, num_stops)
    if valid.numel():
        banned = token_mask(token_ids, valid, vocab_size)
        if check_all_masked_rows:
            # A grammar that allows nothing but stopping overrides min_tokens.
            must_stop = logits.masked_fill(banned, -torch.inf).amax(1) == -torch.inf
            must_stop &= restore_when_all_masked[req] != 0
            banned = banned & ~(must_stop.unsqueeze(1) & logits.isfinite())
        logits.masked_fill_(banned, -torch.inf)


def apply_bad_words(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    bad_word_token_ids: Tensor,
    bad_word_offsets: Tensor,
    num_bad_words: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    max_num_bad_words: int,
) -> None:
    """Mask the last token of each bad word whose other tokens end the output.

    A row of `bad_word_token_ids` holds a request's words end to end, and its row of
    `bad_word_offsets` where each starts, then where the last ends.
    """
    req = expanded_idx_mapping
    is_word = arange(max_num_bad_words, req) < num_bad_words[req].unsqueeze(1)
    ends = bad_word_offsets[req, 1 : max_num_bad_words + 1].long() * is_word
    width = upper_bound(ends, bad_word_token_ids.shape[1])
    expected = bad_word_token_ids[req, :width]

    # Line up every word with the end of the sequence and compare all tokens at once.
    # Those past a request's last word fall in an extra word that is never read.
    slot = arange(width, req).repeat(req.shape[0], 1)
    word = count_reached(torch.where(is_word, ends, width + 1), slot)
    ends = torch.nn.functional.pad(ends, (0, 1))
    distance = ends.gather(1, word) - 1 - slot
    positions = (total_len[req] + expanded_local_pos).unsqueeze(1) - distance
    actual = read_history(
        positions, req, expanded_local_pos, all_token_ids, total_len, input_ids
    )
    in_prompt = positions < prompt_len[req].unsqueeze(1)
    differs = (distance > 0) & (in_prompt | (actual != expected))
    num_differing = torch.zeros_like(ends, dtype=torch.int32).scatter_add_(
        1, word, differs.int()
    )

    completes = is_word & (num_differing[:, :-1] == 0)
    last_tokens = expected.gather(1, (ends[:, :-1] - 1).clamp(min=0))
    logits.masked_fill_(token_mask(last_tokens, completes, logits.shape[1]), -torch.inf)


def bincount(
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    max_prefill_len: int,
) -> None:
    """Rebuild the penalty statistics of new or resumed requests.

    `prompt_bin_mask` has a bit, and `output_bin_counts` an int32, per request and
    token id.
    """
    req = expanded_idx_mapping
    vocab_size = output_bin_counts.shape[1]
    tokens = all_token_ids[req, :max_prefill_len].long()
    pos = arange(max_prefill_len, req)
    in_prompt = pos < prompt_len[req].unsqueeze(1)
    in_output = ~in_prompt & (pos < prefill_len[req].unsqueeze(1))
    seen = token_mask(tokens, in_prompt, vocab_size)
    prompt_bin_mask[req] = pack_bits(seen, torch.int32)
    counts = output_bin_counts.new_zeros(req.shape[0], vocab_size)
    output_bin_counts[req] = counts.scatter_add_(1, tokens * in_output, in_output.int())


def apply_penalties(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,
    expanded_local_pos: Tensor,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> None:
    """Apply the three penalties, counting the drafts before each row as output.

    `token_ids` is `[num_logits]`: each row's input token.
    """
    num_logits, vocab_size = logits.shape
    req = expanded_idx_mapping
    repetition = repetition_penalty[req]
    frequency = frequency_penalty[req]
    presence = presence_penalty[req]
    rows = covering((repetition != 1) | (frequency != 0) | (presence != 0))
    req = req[rows]

    counts = output_bin_counts[req, :vocab_size]
    if max_num_drafts := upper_bound(expanded_local_pos, num_logits - 1):
        back = arange(max_num_drafts, req)
        drafts = token_ids[(arange(num_logits, req)[rows, None] - back).clamp(min=0)]
        counted = (back < expanded_local_pos[rows, None]) & (drafts >= 0)
        counts.scatter_add_(1, (drafts * counted).long(), counted.int())
    seen = unpack_bits(prompt_bin_mask[req], vocab_size) | counts.bool()

    # Few tokens have been seen, and the host can pick them out.
    entries = seen.nonzero(as_tuple=True) if on_host(seen) else ...
    repetition, frequency, presence = (
        penalty[rows, None].expand_as(seen)[entries]
        for penalty in (repetition, frequency, presence)
    )
    counts = counts[entries]
    scale = torch.where(seen[entries], repetition, 1.0)
    selected = logits[rows]
    penalized = selected[entries].float()
    penalized *= torch.where(penalized > 0, scale.reciprocal(), scale)
    penalized -= frequency * counts
    penalized -= presence * (counts > 0)
    selected[entries] = penalized.to(logits.dtype)
    logits[rows] = selected
