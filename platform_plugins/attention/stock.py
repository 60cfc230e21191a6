"""vLLM's own attention kernels, as implementations for the conformance table.

TRITON_ATTN is called directly, which also tries float8 caches and graphs.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from platform_plugins.attention.stock_adapter import adapt
from platform_plugins.kernels.chips import chip_of
from platform_plugins.kernels.conformance import attention
from platform_plugins.kernels.conformance.attention import Implementation
from platform_plugins.kernels.conformance.attention_inputs import Inputs
from platform_plugins.kernels.conformance.runner import Check, Unsupported
from platform_plugins.kernels.conformance.timing import Launch


def checks(device: torch.device) -> Iterator[Check]:
    """Checks vLLM's choice for this card, and TRITON_ATTN, which it falls back to."""
    chosen = _default_backend()
    others = [] if chosen.get_name() == TRITON_ATTN.name else [adapt(chosen)]
    return attention.checks(device, [*others, TRITON_ATTN])


def _default_backend() -> Any:
    """The backend that vLLM alone would give a Llama-like float16 layer."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.attention.selector import get_attn_backend

    with set_current_vllm_config(VllmConfig()):
        return get_attn_backend(128, torch.float16, "auto", num_heads=32)


def _prepare_triton(inputs: Inputs, output: torch.Tensor) -> Launch:
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends import triton_attn
    from vllm.v1.attention.ops import triton_unified_attention as stock
    from vllm.v1.kv_cache_interface import KVQuantMode

    _, num_heads, head_size = inputs.query.shape
    if head_size > (chip_of(output.device).stock_head_size or head_size):
        raise Unsupported("cannot arise in serving: TRITON_PAGED takes such heads here")
    mode = KVQuantMode.NONE
    if inputs.kv_cache.dtype != inputs.query.dtype:
        if inputs.kv_cache.dtype != current_platform.fp8_dtype() or (
            current_platform.is_cuda()
            and not current_platform.has_device_capability(89)
        ):
            raise Unsupported(f"no {inputs.kv_cache.dtype} cache on this card")
        mode = KVQuantMode.FP8_PER_TENSOR

    # The split-KV scratch, sized as vLLM's metadata builder does.
    threshold = triton_attn.MIN_LAUNCH_GRID_SIZE_2D // inputs.kv_cache.shape[1]
    segments = triton_attn.NUM_PAR_SOFTMAX_SEGMENTS
    rows = threshold * min(inputs.max_query_len, stock.MAX_3D_QUERY_LEN)
    scratch = partial(torch.empty, dtype=torch.float32, device=output.device)
    head_padded = 1 << (head_size - 1).bit_length()
    keys, values = inputs.kv_cache.transpose(1, 2).chunk(2, dim=-1)
    window = inputs.sliding_window
    return partial(
        stock.unified_attention,
        q=inputs.query,
        k=keys,
        v=values,
        out=output,
        cu_seqlens_q=inputs.query_start_loc,
        max_seqlen_q=inputs.max_query_len,
        seqused_k=inputs.seq_lens,
        max_seqlen_k=inputs.block_table.shape[1] * keys.shape[1],
        softmax_scale=inputs.scale,
        causal=True,
        window_size=[window - 1, 0] if window else [-1, -1],
        block_table=inputs.block_table,
        softcap=inputs.soft_cap or 0,
        alibi_slopes=inputs.alibi_slopes,
        q_descale=None,
        k_descale=inputs.k_scale,
        v_descale=inputs.v_scale,
        kv_quant_mode=mode,
        sinks=inputs.sinks,
        seq_threshold_3D=threshold,
        num_par_softmax_segments=segments,
        softmax_segm_output=scratch(rows, num_heads, segments, head_padded),
        softmax_segm_max=scratch(rows, num_heads, segments),
        softmax_segm_expsum=scratch(rows, num_heads, segments),
    )


TRITON_ATTN = Implementation("TRITON_ATTN", _prepare_triton, is_stock=True)
