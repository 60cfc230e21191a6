"""`kernels.torch_attention` as a vLLM attention backend."""

from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from platform_plugins.attention.check import check_on_device
from platform_plugins.kernels.torch_attention import (
    AttentionPlan,
    paged_attention,
    plan_attention,
    write_cache,
)


@dataclass
class TorchAttentionMetadata:
    num_actual_tokens: int
    query_start_loc: list[int]
    seq_lens: list[int]
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    _plans: dict[object, AttentionPlan] = field(default_factory=dict)

    def plan_for(
        self, kv_cache: torch.Tensor, num_heads: int, sliding_window: int | None
    ) -> AttentionPlan:
        """The first layer of each kind plans the step, and the others reuse that."""
        kind = (kv_cache.shape, kv_cache.stride(), num_heads, sliding_window)
        if kind not in self._plans:
            self._plans[kind] = plan_attention(
                kv_cache,
                self.block_table,
                self.slot_mapping,
                self.query_start_loc,
                self.seq_lens,
                num_heads,
                sliding_window,
            )
        return self._plans[kind]


class TorchAttentionMetadataBuilder(AttentionMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> TorchAttentionMetadata:
        common = common_attn_metadata
        return TorchAttentionMetadata(
            num_actual_tokens=common.num_actual_tokens,
            query_start_loc=common.query_start_loc_cpu.tolist(),
            seq_lens=common.seq_lens.tolist(),
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping[: common.num_actual_tokens],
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
        vllm_config = get_current_vllm_config()
        in_fp32 = "attention" in current_platform.reductions(vllm_config)
        self.acc_dtype = torch.float32 if in_fp32 else vllm_config.model_config.dtype
        check_on_device("TORCH_PAGED", head_size, num_heads, num_kv_heads)

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: TorchAttentionMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # vLLM's memory profiling run, which has no cache
            return output.zero_()
        plan = attn_metadata.plan_for(kv_cache, self.num_heads, self.sliding_window)
        if self.kv_sharing_target_layer_name is None:
            num_tokens = attn_metadata.num_actual_tokens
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
            self.acc_dtype,
        )
        return output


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
        return TorchAttentionMetadataBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True
