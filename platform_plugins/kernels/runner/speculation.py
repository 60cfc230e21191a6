"""N-gram drafts, and rejection sampling of drafts that come with no probabilities."""

import torch
from torch import Tensor

from platform_plugins.kernels.runner.host import batch_is_greedy, covering, known_all
from platform_plugins.kernels.runner.indexing import arange, locate, read_rows
from platform_plugins.kernels.runner.noise import philox_uniform
from platform_plugins.kernels.runner.sampling import gumbel_sample


def propose_ngram_drafts(
    all_token_ids: Tensor,
    idx_mapping: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    last_sampled: Tensor,
    min_n: int,
    max_n: int,
    num_drafts: int,
) -> Tensor:
    """`[num_reqs, num_drafts]` int64: what followed the sequence's ending before.

    The longest ending of `min_n` to `max_n` tokens wins, then its latest occurrence.
    The last sampled token fills in where there is nothing to propose. The work grows
    with the width of `all_token_ids`, so cut it to the longest sequence.
    """
    req = idx_mapping.unsqueeze(1)
    tokens = all_token_ids[idx_mapping]
    width = tokens.shape[1]
    seq_len = total_len[req]
    ending = read_rows(all_token_ids, req, seq_len - 1 - arange(max_n, req))

    # Column i is about the occurrence whose last token is token i.
    column = torch.arange(width, dtype=torch.int32, device=tokens.device)
    matching = (column < seq_len - 1) & (num_sampled > 0).unsqueeze(1)
    length = torch.zeros_like(tokens)
    for back in range(min(max_n, width)):
        matching[:, :back] = False
        matching[:, back:] &= tokens[:, : width - back] == ending[:, back, None]
        length += matching
    best = length.mul_(width).add_(column).amax(1, keepdim=True)

    source = best % width + 1 + arange(num_drafts, req)
    found = (best >= min_n * width) & (source < seq_len)
    drafts = read_rows(all_token_ids, req, source)
    return torch.where(found, drafts, last_sampled.view(-1)[req])


def gather_draft_sampled(
    input_ids: Tensor,
    positions: Tensor,
    logits_indices: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each logits row's input token and position, both `[num_logits]`.

    Drafts in a step that starts inside the prefill are only padding and become -1.
    """
    pos = positions[logits_indices]
    in_prefill = pos - expanded_local_pos < prefill_len[expanded_idx_mapping]
    is_placeholder = in_prefill & (expanded_local_pos > 0)
    return input_ids[logits_indices].masked_fill_(is_placeholder, -1), pos


def rejection_sample(
    target_logits: Tensor,
    draft_logits_cache: None,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    synthetic_conditional_rates: None = None,
    use_fp64: bool = False,
    **_others: object,  # for methods that the platform refuses, and for tuning
) -> tuple[Tensor, Tensor]:
    """Keep each request's drafts up to the first rejected one, then sample a token.

    Row `i` of the logits judges `draft_sampled[i + 1]`. A greedy request accepts its
    argmax, any other accepts a draft with that draft's probability, and none accepts
    -1. Returns `[num_reqs, num_speculative_steps + 1]` int64 tokens and the
    `[num_reqs]` int32 number of them that count.
    """
    logits, num_logits = target_logits, target_logits.shape[0]
    draft = draft_sampled.roll(-1).long()
    is_greedy = temperature[expanded_idx_mapping] == 0
    all_greedy = batch_is_greedy.get() or known_all(is_greedy)
    best = logits.argmax(1)
    accepted = best == draft
    if not all_greedy:
        rows = covering(~is_greedy)
        logprobs = logits[rows].log_softmax(1, dtype=torch.float32)
        logprob = logprobs.gather(1, draft[rows, None].clamp(min=0)).squeeze(1)
        uniform = philox_uniform(seed[expanded_idx_mapping[rows]], pos[rows])
        lucky = (logprob > uniform.log()) & (draft[rows] >= 0)
        accepted[rows] = torch.where(is_greedy[rows], accepted[rows], lucky)

    first_row = cu_num_logits[:-1].unsqueeze(1)
    num_drafts = cu_num_logits.diff().unsqueeze(1) - 1
    step = arange(num_speculative_steps + 1, logits)
    step_row = (first_row + step).clamp_(max=num_logits - 1)
    stops = ~accepted[step_row] | (step >= num_drafts)
    keeps = stops.cumsum(1) == 0
    num_accepted = keeps.sum(1, keepdim=True)
    last_row = (first_row + num_accepted).squeeze(1)

    if all_greedy:
        last = best[last_row]
    else:
        # What is left of the distribution once the rejected draft is taken out.
        rejected = torch.where(num_accepted < num_drafts, draft[last_row, None], -1)
        is_rejected = arange(logits.shape[1], logits) == rejected
        residual = logits[last_row].masked_fill_(is_rejected, -torch.inf)
        last = gumbel_sample(
            residual,
            idx_mapping,
            temperature,
            seed,
            pos[last_row],
            apply_temperature=False,
            is_drafting=False,
            use_fp64=use_fp64,
        )
    sampled = torch.where(keeps, draft[step_row], last.unsqueeze(1))
    return sampled, num_accepted.squeeze(1).int() + 1


def flatten_sampled(
    output: Tensor,
    sampled: Tensor,
    _stride: int,
    num_sampled: Tensor,
    cu_num_logits: Tensor,
    **_launch: int,
) -> None:
    """Fill `[num_logits]` `output` with the token that each row produced, or else 0."""
    row, step = locate(cu_num_logits, len(output))
    output.copy_(read_rows(sampled, row, step) * (step < num_sampled[row]))
