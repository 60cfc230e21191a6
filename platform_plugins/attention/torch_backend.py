"""`kernels.torch_attention` as a vLLM attention backend."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

from platform_plugins.attention.check import choose_checked
from platform_plugins.attention.step_builder import AttentionStepBuilder
from platform_plugins.kernel_choice import Choice
from platform_plugins.kernels.attention_step import AttentionStep
from platform_plugins.kernels.conformance.attention import TORCH_PAGED
from platform_plugins.kernels.encoder_attention import encoder_attention
from platform_plugins.kernels.torch_attention import (
    paged_attention,
    plan_step,
    write_cache,
)


class TorchAttentionImpl(AttentionImpl):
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
        sinks: torch.Tensor | None = None,
    ) -> None:
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.alibi_slopes = (
            None
            if alibi_slopes is None
            else torch.tensor(alibi_slopes, dtype=torch.float32)
        )
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks
        self.attn_type = attn_type
        self.choice = self.choose_kernel()

    def choose_kernel(self) -> Choice:
        return choose_checked(self, TORCH_PAGED)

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
        if self.attn_type == AttentionType.ENCODER_ONLY:
            self.attend_uncached(query, key, value, attn_metadata, output)
        else:
            self.attend_paged(query, key, value, kv_cache, attn_metadata, output)
        return output

    def attend_uncached(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        step: AttentionStep,
        output: torch.Tensor,
    ) -> None:
        encoder_attention(
            query,
            key,
            value,
            output,
            step.query_start_loc,
            self.scale,
            self.sliding_window,
            self.logits_soft_cap,
            self.alibi_slopes,
        )

    def attend_paged(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        step: AttentionStep,
        output: torch.Tensor,
    ) -> None:
        plan = plan_step(step, kv_cache, self.num_heads, self.sliding_window)
        if self.kv_sharing_target_layer_name is None:
            num_tokens = step.num_actual_tokens
            write_cache(key[:num_tokens], value[:num_tokens], kv_cache, plan)
        paged_attention(
            query,
            kv_cache,
            output,
            plan,
            self.scale,
            self.logits_soft_cap,
            self.alibi_slopes,
            self.sinks,
        )


class TorchAttentionBackend(AttentionBackend):
    supported_dtypes = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "TORCH_PAGED"

    @staticmethod
    def get_impl_cls() -> type[Any]:
        return TorchAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return AttentionStepBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_sink(cls) -> bool:
        return True
