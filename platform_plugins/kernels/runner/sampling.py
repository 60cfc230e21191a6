"""Choose tokens from `[num_logits, vocab_size]` logits."""

import torch
from torch import Tensor

from platform_plugins.kernels.runner.host import (
    batch_is_greedy,
    covering,
    known_all,
    on_host,
)
from platform_plugins.kernels.runner.noise import gumbel_noise

# Finding this many takes a tenth of the time of sorting a 49k vocabulary on a CPU.
_NUM_TOP_P_CANDIDATES = 512


def get_num_nans(logits: Tensor) -> Tensor:
    """`[num_logits]` int32: the NaNs in each row."""
    return logits.isnan().sum(1, dtype=torch.int32)


def apply_temperature(
    logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor
) -> None:
    """Divide in place each row whose temperature is not 0."""
    temperature = temperature[expanded_idx_mapping]
    logits.div_(temperature.masked_fill_(temperature == 0, 1).unsqueeze(1))


def apply_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    """Mask in place the tokens less than `min_p` times as likely as the best."""
    floor = logits.amax(1) + min_p[expanded_idx_mapping].log()
    logits.masked_fill_(logits < floor.unsqueeze(1), -torch.inf)


def try_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor) -> Tensor:
    """Apply top-k, then top-p, in place to the rows that keep only a few tokens.

    `k` and `p` are `[num_logits]`. Returns a flag for each row that was left as it
    was, because it would take a sort of the whole vocabulary.
    """
    vocab_size = logits.shape[1]
    top, token_ids = logits.topk(min(_NUM_TOP_P_CANDIDATES, vocab_size))
    total = logits.logsumexp(1, keepdim=True)
    undecided = total.isnan()
    if k is not None:
        k = k.unsqueeze(1)
        kth = top.gather(1, k.clamp(max=top.shape[1]).long() - 1)
        has_k = k < vocab_size
        top.masked_fill_(has_k & (top < kth), -torch.inf)
        total = torch.where(has_k, top.logsumexp(1, keepdim=True), total)
        undecided |= has_k & (top[:, -1:] != -torch.inf)
    p = p.unsqueeze(1)
    mass = (top - total).exp_().cumsum(1)
    top[:, 1:].masked_fill_((mass[:, :-1] >= p) & (p < 1), -torch.inf)
    undecided |= top[:, -1:] != -torch.inf
    kept = torch.full_like(logits, -torch.inf).scatter_(1, token_ids, top)
    torch.where(undecided, logits, kept, out=logits)
    return undecided.squeeze(1)


def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    logits_cache: Tensor | None = None,
    logits_cache_col: Tensor | None = None,
    use_fp64: bool = False,
    logits_cache_source: Tensor | None = None,
    logits_cache_row_mapping: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`[num_logits]` int64 tokens: the argmax, after noise unless temperature is 0.

    The noise depends only on the request's seed, the row's `pos` and the token id.
    A row with NaNs gives the first of them, and one that is all -inf gives token 0.
    """
    if is_drafting or logits_cache is not None or bias is not None:
        raise NotImplementedError("Sampling from a draft model needs Triton.")
    if batch_is_greedy.get():
        return argmax(logits)
    temperature = temperature[expanded_idx_mapping]
    is_greedy = (temperature == 0) | (expanded_idx_mapping < 0)
    if known_all(is_greedy):
        return argmax(logits)

    rows = covering(~is_greedy)
    scores = logits[rows]
    # Noise costs far more than finding the few tokens that top-k or top-p left.
    token_ids = _tokens_in_play(scores) if on_host(scores) else slice(None)
    scores = scores[:, token_ids]
    if apply_temperature:
        scores = scores / temperature.masked_fill_(is_greedy, 1)[rows].unsqueeze(1)
    seed = seed[expanded_idx_mapping[rows]]
    noise = gumbel_noise(seed, pos[rows], logits.shape[1], use_fp64, token_ids)
    sampled = argmax(noise.mul_(~is_greedy[rows].unsqueeze(1)).add_(scores))
    if isinstance(token_ids, Tensor):
        sampled = token_ids[sampled]
    if isinstance(rows, Tensor):
        sampled = argmax(logits).index_copy_(0, rows, sampled)
    return sampled


def argmax(logits: Tensor) -> Tensor:
    """`logits.argmax(1)`. On a CPU that is not vectorised, and NumPy's is."""
    if not on_host(logits):
        return logits.argmax(1)
    wide = logits.float() if logits.itemsize == 2 else logits
    return torch.from_numpy(wide.numpy().argmax(1))


def _tokens_in_play(logits: Tensor) -> Tensor | slice:
    in_play = logits.amax(0) != -torch.inf
    # What a row gives if it is all -inf.
    in_play[0] = True
    return covering(in_play) if in_play.sum() < len(in_play) // 2 else slice(None)
