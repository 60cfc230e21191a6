"""The module attributes of vLLM to replace, by qualified name.

Where a kernel has a launcher of its own, the launcher is replaced. The functions here
adapt the kernels that vLLM launches from inside longer code, dropping their strides
and block sizes.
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


def _apply_write(
    output: Tensor,
    _stride: int,
    indices: Tensor,
    starts: Tensor,
    contents: Tensor,
    cu_lens: Tensor,
    _group_ids: None,
    **_launch: Any,
) -> None:
    staged_writes.apply_write(output, indices, starts, contents, cu_lens)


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


def _fill_logprob_token_ids(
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
    **launch: Any,
) -> None:
    logprobs.fill_logprob_token_ids(
        out_token_ids,
        out_valid,
        sampled_token_ids,
        topk_token_ids,
        launch["NUM_TOPK"],
        expanded_idx_mapping,
        num_requested,
        requested_token_ids,
    )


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


def _flatten_sampled(
    output: Tensor,
    sampled: Tensor,
    _stride: int,
    num_sampled: Tensor,
    cu_num_logits: Tensor,
    **_launch: Any,
) -> None:
    output.copy_(
        speculation.flatten_sampled(sampled, num_sampled, cu_num_logits, len(output))
    )


def _rejection_sample(
    target_logits: Tensor,
    draft_logits_cache: object | None,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    temperature: Tensor,
    seed: Tensor,
    num_speculative_steps: int,
    synthetic_conditional_rates: Tensor | None = None,
    use_fp64: bool = False,
    use_block_verification: bool = False,
    *,
    watermark_key: int | None = None,
    fly_window_size: int = 0,
    **_tuning: Any,
) -> tuple[Tensor, Tensor]:
    unsupported = {
        "draft_sample_method='probabilistic'": draft_logits_cache is not None,
        "rejection_sample_method='synthetic'": synthetic_conditional_rates is not None,
        "rejection_sample_method='block'": use_block_verification,
        "rejection_sample_method='fly'": fly_window_size > 0,
        "watermarking": watermark_key is not None,
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise NotImplementedError(f"Speculation with {feature} needs Triton.")
    return speculation.rejection_sample(
        target_logits,
        draft_sampled,
        cu_num_logits,
        pos,
        idx_mapping,
        expanded_idx_mapping,
        temperature,
        seed,
        num_speculative_steps,
        use_fp64,
    )


_RUNNER: dict[str, dict[str, Callable[..., Any]]] = {
    "buffer_utils": {"_apply_write_kernel": _apply_write},
    "input_batch": {
        "prepare_prefill_inputs": input_batch.prepare_prefill_inputs,
        "prepare_pos_seq_lens": input_batch.prepare_pos_seq_lens,
        "combine_sampled_and_draft_tokens": (
            input_batch.combine_sampled_and_draft_tokens
        ),
        "expand_idx_mapping": input_batch.expand_idx_mapping,
        "get_num_sampled_and_rejected": input_batch.get_num_sampled_and_rejected,
        "post_update": input_batch.post_update,
        "post_update_num_computed_tokens": input_batch.post_update_num_computed_tokens,
    },
    "metrics.logits": {"get_num_nans": sampling.get_num_nans},
    "sample.bad_words": {"apply_bad_words": logits_processing.apply_bad_words},
    "sample.gumbel": {
        "apply_temperature": sampling.apply_temperature,
        "gumbel_sample": sampling.gumbel_sample,
    },
    "sample.logit_bias": {"apply_logit_bias": logits_processing.apply_logit_bias},
    "sample.logprob": {
        "compute_token_logprobs": logprobs.compute_token_logprobs,
        "_ranks_kernel": _ranks,
        "_fill_logprob_token_ids_kernel": _fill_logprob_token_ids,
    },
    "sample.min_p": {"apply_min_p": sampling.apply_min_p},
    "sample.output": {"_compact_sampling_mask_triton": _compact_sampling_mask},
    "sample.penalties": {
        "apply_penalties": logits_processing.apply_penalties,
        "bincount": logits_processing.bincount,
    },
    "sample.prompt_logprob": {
        "get_prompt_logprobs_token_ids": logprobs.get_prompt_logprobs_token_ids
    },
    "sample.thinking_budget": {
        "apply_thinking_budget": forced_tokens.apply_thinking_budget
    },
    "sample.trace_replay": {
        "apply_trace_tokens": forced_tokens.apply_trace_tokens,
        "apply_trace_tokens_to_verified": forced_tokens.apply_trace_tokens_to_verified,
    },
    "spec_decode.rejection_sampler": {
        "gather_draft_sampled": speculation.gather_draft_sampled,
        "_flatten_sampled_kernel": _flatten_sampled,
    },
    "spec_decode.rejection_sampler_utils": {"rejection_sample": _rejection_sample},
    "structured_outputs": {"_apply_grammar_bitmask_kernel": _apply_grammar_bitmask},
}

TOP_K_TOP_P = "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p"
LAUNCHERS: dict[str, Callable[..., Any]] = {
    TOP_K_TOP_P: _apply_top_k_top_p,
    **{
        f"vllm.v1.worker.gpu.{module}.{name}": function
        for module, functions in _RUNNER.items()
        for name, function in functions.items()
    },
}
