"""Inputs that only some models or requests have."""

import torch
from torch import Tensor

from platform_plugins.kernels.runner.host import upper_bound
from platform_plugins.kernels.runner.indexing import arange, locate, read_rows


def prepare_rope_positions(
    out: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_len: Tensor,
    positions: Tensor,
) -> None:
    """Fill the batch's columns of `[num_dims, max_num_tokens]` M-RoPE positions.

    A prefill reads them from `[max_num_reqs * num_dims, max_model_len]`
    `prefill_positions`. A decode adds the request's delta to its plain `positions`.
    """
    num_dims = out.shape[0]
    cu_lens = query_start_loc[: idx_mapping.shape[0] + 1]
    size = upper_bound(cu_lens, positions.shape[0])
    row, offset = locate(cu_lens, size)
    req = idx_mapping[row]
    pos = positions[:size]
    dim = arange(num_dims, out).unsqueeze(1)
    rope = torch.where(
        positions[cu_lens[row]] < prefill_len[req],
        read_rows(prefill_positions, req * num_dims + dim, pos),
        pos + prefill_delta[req],
    )
    out[:, :size] = torch.where(offset < cu_lens.diff()[row], rope, out[:, :size])


def overlay_prompt_embeds(
    inputs_embeds: Tensor, prompt_embeds: Tensor, is_token_id: Tensor | None, start: int
) -> None:
    """Copy a prompt's embeddings, from token `start`, over its scheduled tokens.

    `inputs_embeds` is `[query_len, hidden_size]`. Tokens past the prompt, or flagged
    in `[prompt_len]` `is_token_id`, keep the embedding that they have.
    """
    source = prompt_embeds[start : start + inputs_embeds.shape[0]]
    target = inputs_embeds[: source.shape[0]]
    if is_token_id is not None:
        keep = is_token_id[start : start + source.shape[0], None] != 0
        source = torch.where(keep, target, source)
    target.copy_(source)
