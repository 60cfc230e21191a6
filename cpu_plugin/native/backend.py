"""attention.c as a vLLM attention backend: one call for a layer's whole batch."""

from functools import cache
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionType

from cpu_plugin.native import attention, library
from cpu_plugin.native.conformance import NATIVE_PAGED, encoder_check
from platform_plugins.attention.check import choose_checked
from platform_plugins.attention.torch_backend import (
    TorchAttentionBackend,
    TorchAttentionImpl,
)
from platform_plugins.kernel_choice import Choice
from platform_plugins.kernels.attention_step import AttentionStep
from platform_plugins.kernels.conformance.attention import TORCH_PAGED
from platform_plugins.kernels.conformance.runner import run_check


class NativeAttentionImpl(TorchAttentionImpl):
    def choose_kernel(self) -> Choice:
        # vLLM does not say these when it asks for a backend.
        lacking = self.logits_soft_cap or self.alibi_slopes is not None
        objections = {NATIVE_PAGED.name: "has no soft cap or ALiBi"} if lacking else {}
        is_encoder = self.attn_type == AttentionType.ENCODER_ONLY
        if is_encoder and self.sliding_window:
            objections[NATIVE_PAGED.name] = "has no window that looks both ways"
        heads = self.head_size, self.num_heads, self.num_kv_heads
        dtype = torch.get_default_dtype()

        def check_encoder(name: str) -> str | None:
            applies = is_encoder and name == NATIVE_PAGED.name
            return _encoder_failure(*heads, dtype) if applies else None

        kernels = NATIVE_PAGED, TORCH_PAGED
        return choose_checked(
            self, *kernels, objections=objections, further_check=check_encoder
        )

    def attend_uncached(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        step: AttentionStep,
        output: torch.Tensor,
    ) -> None:
        if self.choice.kernel != NATIVE_PAGED.name:
            super().attend_uncached(query, key, value, step, output)
            return
        attention.attend_to_whole_requests(query, key, value, step, output, self.scale)

    def attend_paged(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        step: AttentionStep,
        output: torch.Tensor,
    ) -> None:
        if self.choice.kernel != NATIVE_PAGED.name:
            super().attend_paged(query, key, value, kv_cache, step, output)
            return
        plan = self.plan(step, kv_cache)
        if self.kv_sharing_target_layer_name is None:
            plan.write_cache(key, value, kv_cache)
        plan.attend(query, kv_cache, output, self.scale)

    def plan(self, step: AttentionStep, kv_cache: torch.Tensor) -> attention.Plan:
        layer = (self.num_heads, self.sliding_window)
        return step.planned(
            (attention.Plan, kv_cache.shape, kv_cache.stride(), kv_cache.dtype, layer),
            lambda: attention.Plan(step, kv_cache, *layer),
        )


class NativeAttentionBackend(TorchAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "NATIVE_PAGED"

    @staticmethod
    def get_impl_cls() -> type[Any]:
        return NativeAttentionImpl

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return attention.takes_head_size(head_size)

    @classmethod
    def supports_sink(cls) -> bool:
        return False

    @classmethod
    def validate_configuration(cls, *args: Any, **kwargs: Any) -> list[str]:
        if why := library.why_unavailable():
            return [f"that it {why}"]
        return list(super().validate_configuration(*args, **kwargs))


@cache
def _encoder_failure(
    head_size: int, num_heads: int, num_kv_heads: int, dtype: torch.dtype
) -> str | None:
    return run_check(encoder_check(head_size, num_heads, num_kv_heads, dtype)).reason
