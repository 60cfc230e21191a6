"""Two patches that make Humming fit to serve in float16."""

from functools import cache
from typing import Any

import vllm.envs
from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe
from vllm.model_executor.layers.quantization.utils.humming import linear

from platform_plugins.engine.compat import humming_fp8_kernel
from platform_plugins.mixing import Stock, patch


class _BatchInvariantVariables:
    VLLM_BATCH_INVARIANT = True

    def __getattr__(self, name: str) -> Any:
        return getattr(vllm.envs, name)


def forbid_stream_k() -> None:
    """Its accumulators are fp32, but stream-K rounds each slice and adds those up in
    the output. Only batch-invariant mode turns that off, and vLLM has one switch for
    the whole engine. Delete this when stream-K has an fp32 workspace."""
    linear.envs = fused_humming_moe.envs = _BatchInvariantVariables()


@cache
def refuse_short_blocks() -> None:
    """It accepts FP8 weights that end in part of a block, and then fails to repack
    them. So they would not go on to Marlin. Delete this when it says so itself."""

    @patch(humming_fp8_kernel(), "can_implement")
    def can_implement(stock: Stock, config: Any) -> tuple[bool, str | None]:
        block = config.weight_quant_key.scale.group_shape
        sizes = zip(config.weight_shape, block, strict=True)
        if block.row > 1 and any(size % side for size, side in sizes):
            return False, "its weights end in part of a block"
        return stock(config)
