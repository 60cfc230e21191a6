"""`layer.PagedAttention` as a vLLM attention backend."""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from ascend_plugin.attention import limits
from ascend_plugin.attention.conformance import ASCEND_PAGED, load_cases
from ascend_plugin.attention.layer import PagedAttention, log_fallback
from platform_plugins.attention.check import choose_checked
from platform_plugins.attention.step_builder import AttentionStepBuilder
from platform_plugins.kernels.attention_step import AttentionStep


class AscendAttentionImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: None = None,  # a layer that has some goes to another backend
    ) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.attention = PagedAttention(
            num_heads,
            num_kv_heads,
            head_size,
            self.scale,
            sliding_window,
            logits_soft_cap,
            None
            if alibi_slopes is None
            else torch.tensor(alibi_slopes, dtype=torch.float32),
        )
        if self.attention.objection:
            log_fallback(self.attention.objection)
        cases = load_cases(self.attention)
        self.choice = choose_checked(self, ASCEND_PAGED, cases=cases)

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: AttentionStep | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # vLLM's memory profiling run, which has no cache
            return output.zero_()
        new_entries = None if self.kv_sharing_target_layer_name else (key, value)
        self.attention(query, new_entries, kv_cache, attn_metadata, output)
        return output


class AscendAttentionBackend(AttentionBackend):
    supported_dtypes = list(limits.DTYPES)

    @staticmethod
    def get_name() -> str:
        return ASCEND_PAGED.name

    @staticmethod
    def get_impl_cls() -> type[Any]:
        return AscendAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return AttentionStepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [limits.BLOCK_SIZE]

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        # vLLM cannot split a larger block when K and V lie in separate planes.
        return block_size in (None, limits.BLOCK_SIZE)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= limits.HEAD_SIZES[-1]

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *rest: Any
    ) -> str | None:
        config = get_current_vllm_config_or_none()
        if config and config.model_config and config.model_config.is_hybrid:
            return "blocks as large as a hybrid model's state not supported"
        if kv_cache_dtype in (None, "auto", str(dtype).removeprefix("torch.")):
            return None
        return "a KV cache in another dtype than the model's not supported"

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Two slots for each token: the keys of all its heads, and the values."""
        width = spec.num_kv_heads * limits.padded_head_size(spec.head_size)
        return replace(
            spec, num_head_slots=2, state_content_bytes=width * spec.dtype.itemsize
        )

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        # The first gives the operator its two contiguous planes. vLLM needs the second
        # for a model whose layers' caches differ in shape.
        return KVCacheLayout.LHBNC, KVCacheLayout.LBHNC
