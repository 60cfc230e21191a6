"""`kernels.triton_attention` as a vLLM attention backend.

vLLM's Triton backend supplies the metadata, graph support and the cache write, and
still runs encoders, which have no paged cache.
"""

from typing import Any

import torch
from vllm._custom_ops import reshape_and_cache_flash
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadata,
)

from platform_plugins.attention.check import choose_checked
from platform_plugins.kernels.conformance.attention import TRITON_PAGED
from platform_plugins.kernels.triton_attention import paged_attention


def stock_refuses_cache(kv_cache_dtype: str) -> bool:
    """Whether vLLM's backend does. Triton has no float8 type before sm_89."""
    return (
        kv_cache_dtype.startswith("fp8")
        and current_platform.is_cuda()
        and not current_platform.has_device_capability(89)
    )


class TritonPagedImpl(TritonAttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._lacks_float8 = stock_refuses_cache(kv_cache_dtype)
        shape = num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window
        declared = "auto" if self._lacks_float8 else kv_cache_dtype
        super().__init__(*shape, declared, *args, **kwargs)
        self.kv_cache_dtype = kv_cache_dtype
        # Only the cache is FP8: a quantized query would cost precision for no bytes.
        self.supports_quant_query_input = False
        if self.attn_type == AttentionType.DECODER:
            self.choice = choose_checked(self, TRITON_PAGED)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not self._lacks_float8 or self.attn_type != AttentionType.DECODER:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
            return
        # vLLM's CUDA kernel converts in software. Triton's also writes only e4m3.
        caches = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        scales = layer._k_scale, layer._v_scale
        reshape_and_cache_flash(key, value, *caches, slot_mapping, "fp8", *scales)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: TritonAttentionMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None or self.attn_type != AttentionType.DECODER:
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output
            )
        if attn_metadata.causal is not True:
            raise NotImplementedError("TRITON_PAGED computes only causal attention.")
        in_fp8 = self.kv_cache_dtype.startswith("fp8")
        num_tokens = attn_metadata.num_actual_tokens
        reach = self.sliding_window[0]
        paged_attention(
            query[:num_tokens],
            kv_cache.view(self.fp8_dtype) if in_fp8 else kv_cache,
            output[:num_tokens],
            query_start_loc=attn_metadata.query_start_loc,
            seq_lens=attn_metadata.seq_lens,
            block_table=attn_metadata.block_table,
            max_query_len=attn_metadata.max_query_len,
            scale=self.scale,
            sliding_window=reach + 1 if reach >= 0 else None,
            soft_cap=self.logits_soft_cap or None,
            alibi_slopes=self.alibi_slopes,
            sinks=self.sinks,
            k_scale=layer._k_scale if in_fp8 else None,
            v_scale=layer._v_scale if in_fp8 else None,
        )
        return output


class TritonPagedBackend(TritonAttentionBackend):
    supported_kv_cache_dtypes = ["auto", "fp8", "fp8_e4m3", "fp8_e5m2"]

    @staticmethod
    def get_name() -> str:
        return "TRITON_PAGED"

    @staticmethod
    def get_impl_cls() -> type[TritonPagedImpl]:
        return TritonPagedImpl

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return 32 <= head_size <= 512

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type != AttentionType.ENCODER_DECODER

    @classmethod
    def _not_supported(cls) -> bool:
        return False

    supports_alibi_sqrt = _not_supported
    supports_batch_invariance = _not_supported
    supports_mm_prefix = _not_supported
    supports_non_causal = _not_supported
    supports_rswa = _not_supported
