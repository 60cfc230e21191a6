"""The site `logits`: the output head gives float32.

Dividing would not do. Near its limit, float16 rounds a logit by up to 16 nats.
"""

from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from platform_plugins.guards.headroom.rescaling import Rescaler
from platform_plugins.guards.shared.sites import LOGITS, Plan
from platform_plugins.mixing import mix_into, unmix
from platform_plugins.quantization.layers.embedding import (
    PackedEmbeddingMethod,
    PackedLogitsProcessor,
)

_GIVE_FLOAT32 = (
    UnquantizedEmbeddingMethod,
    UnquantizedLinearMethod,
    PackedEmbeddingMethod,
)


class HeadRescaler(Rescaler):
    def __init__(self, model: torch.nn.Module) -> None:
        modules: list[Any] = list(model.modules())
        self._dtypes = {
            module: module.head_dtype
            for module in modules
            if isinstance(module, LogitsProcessor)
        }
        self._heads = [m for m in modules if isinstance(m, ParallelLMHead)]
        self._is_wide = False

    @property
    def obstacle(self) -> str | None:
        if all(isinstance(head.quant_method, _GIVE_FLOAT32) for head in self._heads):
            return None
        return "vLLM's quantized kernels give no float32"

    def apply(self, plan: Plan) -> object:
        if self._is_wide == bool(plan.get(LOGITS)):
            return None
        self._is_wide = not self._is_wide
        for processor, dtype in self._dtypes.items():
            processor.head_dtype = torch.float32 if self._is_wide else dtype
            if self._is_wide:
                mix_into(processor, PackedLogitsProcessor)
            else:
                unmix(processor, PackedLogitsProcessor)
        return None  # the head runs outside compiled code and graphs
