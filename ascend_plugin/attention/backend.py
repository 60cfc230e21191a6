"""`layer.PagedAttention` as a vLLM attention backend."""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from ascend_plugin.attention import limits
from ascend_plugin.attention.conformance import ASCEND_PAGED, load_cases
from ascend_plugin.attention.layer import PagedAttention, log_fallback
from platform_plugins.attention.check import choose_checked
from platform_plugins.attention.step_builder import AttentionStepBuilder
from platform_plugins.attention.torch_backend import TorchAttentionImpl
from platform_plugins.kernel_choice import Choice
from platform_plugins.kernels.attention_step import AttentionStep


class AscendAttentionImpl(TorchAttentionImpl):
    def choose_kernel(self) -> Choice:
        self.attention = PagedAttention(
            self.num_heads,
            self.num_kv_heads,
            self.head_size,
            self.scale,
            self.sliding_window,
            self.logits_soft_cap,
            self.alibi_slopes,
        )
        if self.attention.objection:
            log_fallback(self.attention.objection)
        return choose_checked(self, ASCEND_PAGED, cases=load_cases(self.attention))

    def attend_paged(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        step: AttentionStep,
        output: torch.Tensor,
    ) -> None:
        new_entries = None if self.kv_sharing_target_layer_name else (key, value)
        self.attention(query, new_entries, kv_cache, step, output)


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
