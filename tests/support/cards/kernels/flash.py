"""FlashAttention 2 and 3."""

import torch
import vllm.vllm_flash_attn._vllm_fa2_C
import vllm.vllm_flash_attn._vllm_fa3_C  # noqa: F401

from tests.support.cards.kernels import stands_in_for


@stands_in_for("_vllm_fa3_C::get_scheduler_metadata")
def get_scheduler_metadata(batch_size, **_):
    return torch.tensor([batch_size], dtype=torch.int32)


@stands_in_for("_vllm_fa3_C::fwd")
def fwd(q, k, v, out, cu_seqlens_q, page_table, scheduler_metadata, **options):
    assert options["s_aux"] is None
    if scheduler_metadata is not None:
        assert scheduler_metadata[0] == len(cu_seqlens_q) - 1, (
            "another batch's schedule"
        )
    out = q.new_empty(*q.shape[:-1], v.shape[-1]) if out is None else out
    log_sums = torch.full((q.shape[1], len(q)), torch.inf)
    for request, rows in enumerate(map(slice, cu_seqlens_q[:-1], cu_seqlens_q[1:])):
        if page_table is None:
            own = slice(*options["cu_seqlens_k"][request : request + 2])
            keys, values = k[own], v[own]
        else:
            seen = torch.arange(options["seqused_k"][request])
            place = page_table[request, seen // k.shape[1]], seen % k.shape[1]
            keys, values = k[place], v[place]
        if len(keys) and len(q[rows]):
            out[rows], log_sums[:, rows] = _attend(q[rows], keys, values, **options)
    return [out, log_sums, torch.empty(0), torch.empty(0)]


@stands_in_for("_vllm_fa2_C::varlen_fwd")
def varlen_fwd(block_table, alibi_slopes, **options):
    assert alibi_slopes is None
    others = {"page_table": block_table, "scheduler_metadata": None, "s_aux": None}
    # Version 3 begins to read at the window's first key, and version 2 at its tile.
    head_size = options["q"].shape[-1]
    others["tile"] = 256 if head_size <= 64 else 128 if head_size <= 128 else 64
    return fwd(**options, **others)[:2]


@stands_in_for("_C::merge_attn_states")
def merge_attn_states(**arguments):
    from vllm.v1.attention.ops.merge_attn_states import _merge_attn_states_torch

    _merge_attn_states_torch(**arguments)


def _attend(q, k, v, softmax_scale, is_causal, window_size_left, softcap, tile=1, **_):
    if window_size_left >= 0:
        first = max(0, len(k) - len(q) - window_size_left) // tile * tile
        k, v = k[first:], v[first:]
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * softmax_scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (behind < 0) & is_causal
    if window_size_left >= 0:
        hidden |= behind > window_size_left
    scores = scores.masked_fill(hidden, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1)
