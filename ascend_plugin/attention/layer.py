"""One layer's attention: fused within the operator's limits, and PyTorch beyond."""

from dataclasses import dataclass
from functools import cache, cached_property

import torch

from ascend_plugin.attention import fused, limits
from ascend_plugin.attention.plan import FusedPlan, plan_fused
from platform_plugins.kernels import torch_attention
from platform_plugins.kernels.attention_step import AttentionStep
from platform_plugins.log import get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class PagedAttention:
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    sliding_window: int | None = None
    soft_cap: float | None = None
    alibi_slopes: torch.Tensor | None = None

    @cached_property
    def objection(self) -> str | None:
        """What this layer needs that the fused operator does not take."""
        if self.soft_cap:
            return "a soft cap"
        if self.alibi_slopes is not None:
            return "ALiBi"
        return limits.shape_objection(self.num_heads, self.num_kv_heads, self.head_size)

    def __call__(
        self,
        query: torch.Tensor,
        new_entries: tuple[torch.Tensor, torch.Tensor] | None,
        kv_cache: torch.Tensor,
        step: AttentionStep,
        output: torch.Tensor,
    ) -> None:
        """Caches the new keys and values, if it is given any, and fills `output`.

        `kv_cache` is [num_blocks, 2, block_size, num_kv_heads * padded head size].
        """
        keys, values = kv_cache.unflatten(-1, (self.num_kv_heads, -1)).unbind(1)
        if plan := self._fused_plan(step, keys):
            if new_entries:
                fused.write_cache(*new_entries, keys, values, plan)
            fused.paged_attention(query, keys, values, output, plan, self.scale)
            return

        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        tiles = torch_attention.plan_step(
            step, keys, self.num_heads, self.sliding_window
        )
        if new_entries:
            key, value = (new[: step.num_actual_tokens] for new in new_entries)
            torch_attention.write_cache(key, value, keys, tiles, values)
        torch_attention.paged_attention(
            query,
            keys,
            output,
            tiles,
            self.scale,
            self.soft_cap,
            self.alibi_slopes,
            value_cache=values,
        )

    def _fused_plan(self, step: AttentionStep, keys: torch.Tensor) -> FusedPlan | None:
        if self.objection:
            log_fallback(self.objection)
            return None
        if not keys.is_contiguous():
            log_fallback("a KV cache in a layout other than LHBNC")
            return None
        plan = step.planned(
            (FusedPlan, len(keys), self.sliding_window),
            lambda: plan_fused(step, len(keys), self.sliding_window),
        )
        if plan is None:
            log_fallback(f"decoding past {limits.MAX_DECODE_CONTEXT} tokens")
        return plan


@cache  # once, not once for each layer
def log_fallback(need: str) -> None:
    logger.warning(
        "The fused attention operator does not support %s, so that runs in plain "
        "PyTorch, which is slower.",
        need,
    )
