"""Choose tokens from `[num_logits, vocab_size]` logits."""

import torch
from torch import Tensor

from platform_plugins.kernels.runner.host import known_all, rows_covering
from platform_plugins.kernels.runner.noise import gumbel_noise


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
    temperature = temperature[expanded_idx_mapping]
    is_greedy = (temperature == 0) | (expanded_idx_mapping < 0)
    if known_all(is_greedy):
        return logits.argmax(1)

    rows = rows_covering(~is_greedy)
    seed = seed[expanded_idx_mapping[rows]]
    noise = gumbel_noise(seed, pos[rows], logits.shape[1], use_fp64)
    scores = logits[rows]
    if apply_temperature:
        scores = scores / temperature.masked_fill_(is_greedy, 1)[rows].unsqueeze(1)
    scores = noise.mul_(~is_greedy[rows].unsqueeze(1)).add_(scores)
    if isinstance(rows, slice):
        return scores.argmax(1)
    return logits.argmax(1).index_copy_(0, rows, scores.argmax(1))
