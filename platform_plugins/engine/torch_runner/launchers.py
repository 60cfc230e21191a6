"""The module attributes of vLLM to replace, by qualified name.

Where a kernel has a launcher of its own, the launcher is replaced. A kernel that vLLM
launches from inside longer code is replaced by a function that takes its arguments by
position, and ignores its strides and block sizes.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.sample.output import MAX_COMPACT_SUPPORT

from platform_plugins.kernels.runner import (
    forced_tokens,
    input_batch,
    logits_processing,
    logprobs,
    sampling,
    speculation,
    staged_writes,
)
from platform_plugins.kernels.runner.host import covering, on_host


def _apply_grammar_bitmask(
    logits: Tensor,
    _logits_stride: int,
    mapping: Tensor,
    cu_num_logits: Tensor,
    bitmask: Tensor,
    _bitmask_stride: int,
    _vocab_size: int,
    **launch: Any,
) -> None:
    logits_processing.apply_grammar_bitmask(
        logits, mapping, cu_num_logits, bitmask, launch["MASK_STRIDE"]
    )


def _ranks(
    output: Tensor,
    logits: Tensor,
    _stride: int,
    token_ids: Tensor,
    _vocab_size: int,
    **_launch: Any,
) -> None:
    output.copy_(logprobs.compute_ranks(logits, token_ids))


def _compact_sampling_mask(
    logits: Tensor,
    cu_num_logits: Tensor,
    num_sampled_tokens: Tensor,
    max_num_kept: int,
    rows_per_request: int,
) -> tuple[Tensor, Tensor, Tensor]:
    max_num_kept = min(max_num_kept, logits.shape[1], MAX_COMPACT_SUPPORT)
    return logprobs.compact_sampling_mask(
        logits, cu_num_logits, num_sampled_tokens, max_num_kept, rows_per_request
    )


def _apply_top_k_top_p(
    logits: Tensor, k: Tensor | None, p: Tensor | None, *_hints: Any, **_named: Any
) -> Tensor:
    # vLLM would choose Triton if it is importable, and on Arm a C++ operator that
    # only its CPU build has.
    if p is None:
        masked: Tensor = apply_top_k_top_p_pytorch(logits, k, None, on_host(logits))
        return masked
    # Its top-p sorts the vocabulary, 5 ms a row on a CPU, which few rows need.
    needs_sort = p < 1 if k is None else (p < 1) | (k < logits.shape[1])
    if on_host(logits):
        needs_sort &= sampling.try_top_k_top_p(logits, k, p)
    rows = covering(needs_sort)
    k = None if k is None else k[rows]
    logits[rows] = apply_top_k_top_p_pytorch(logits[rows], k, p[rows])
    return logits


# Each has the name of the launcher that it replaces.
_NAMESAKES: dict[str, list[Callable[..., Any]]] = {
    "input_batch": [
        input_batch.prepare_prefill_inputs,
        input_batch.prepare_pos_seq_lens,
        input_batch.combine_sampled_and_draft_tokens,
        input_batch.expand_idx_mapping,
        input_batch.get_num_sampled_and_rejected,
        input_batch.post_update,
        input_batch.post_update_num_computed_tokens,
    ],
    "metrics.logits": [sampling.get_num_nans],
    "sample.bad_words": [logits_processing.apply_bad_words],
    "sample.gumbel": [sampling.apply_temperature, sampling.gumbel_sample],
    "sample.logit_bias": [logits_processing.apply_logit_bias],
    "sample.logprob": [logprobs.compute_token_logprobs],
    "sample.min_p": [sampling.apply_min_p],
    "sample.penalties": [logits_processing.apply_penalties, logits_processing.bincount],
    "sample.prompt_logprob": [logprobs.get_prompt_logprobs_token_ids],
    "sample.thinking_budget": [forced_tokens.apply_thinking_budget],
    "sample.trace_replay": [
        forced_tokens.apply_trace_tokens,
        forced_tokens.apply_trace_tokens_to_verified,
    ],
    "spec_decode.rejection_sampler": [speculation.gather_draft_sampled],
    "spec_decode.rejection_sampler_utils": [speculation.rejection_sample],
}
_RUNNER: dict[str, Callable[..., Any]] = {
    **{
        f"{module}.{f.__name__}": f for module, ours in _NAMESAKES.items() for f in ours
    },
    "buffer_utils._apply_write_kernel": staged_writes.apply_write,
    "sample.logprob._ranks_kernel": _ranks,
    "sample.logprob._fill_logprob_token_ids_kernel": logprobs.fill_logprob_token_ids,
    "sample.output._compact_sampling_mask_triton": _compact_sampling_mask,
    "spec_decode.rejection_sampler._flatten_sampled_kernel": (
        speculation.flatten_sampled
    ),
    "structured_outputs._apply_grammar_bitmask_kernel": _apply_grammar_bitmask,
}

TOP_K_TOP_P = "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p"
LAUNCHERS: dict[str, Callable[..., Any]] = {
    TOP_K_TOP_P: _apply_top_k_top_p,
    **{f"vllm.v1.worker.gpu.{name}": function for name, function in _RUNNER.items()},
}
