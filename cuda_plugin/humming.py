"""Keeps all of Humming's sums in fp32.

Its accumulators are fp32, but stream-K rounds each slice and adds those up in the
output. Only batch-invariant mode turns that off, and vLLM has one switch for the whole
engine. Delete this patch when Humming's stream-K has an fp32 workspace.
"""

from typing import Any

import vllm.envs
from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe
from vllm.model_executor.layers.quantization.utils.humming import linear


class _BatchInvariantVariables:
    VLLM_BATCH_INVARIANT = True

    def __getattr__(self, name: str) -> Any:
        return getattr(vllm.envs, name)


def forbid_stream_k() -> None:
    linear.envs = fused_humming_moe.envs = _BatchInvariantVariables()
