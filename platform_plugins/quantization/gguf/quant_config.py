"""Gives each of vLLM's layers the method that runs it on GGUF's blocks."""

from typing import Any, Self

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from platform_plugins.quantization.gguf import METHOD
from platform_plugins.quantization.gguf.architectures.qwen_hybrid import TILED
from platform_plugins.quantization.gguf.format import GgufFormat, TiledHeadsFormat
from platform_plugins.quantization.layers.embedding import PackedEmbeddingMethod
from platform_plugins.quantization.layers.experts import PackedExpertsMethod
from platform_plugins.quantization.layers.linear import PackedLinearMethod


class GgufConfig(QuantizationConfig):
    """It has no settings: each tensor brings its own type."""

    @classmethod
    def get_name(cls) -> str:
        return METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, VocabParallelEmbedding):
            return PackedEmbeddingMethod(GgufFormat())
        if isinstance(layer, RoutedExperts):
            return PackedExpertsMethod(GgufFormat(), layer.moe_config)
        if not isinstance(layer, LinearBase):
            return None
        if prefix.endswith(".gate"):  # a router, which llama.cpp does not quantize
            return UnquantizedLinearMethod()
        if "visual" in prefix.split("."):  # an mmproj, which is loaded as floats
            return UnquantizedLinearMethod()
        if prefix.endswith(".linear_attn.out_proj"):
            config = get_current_vllm_config().model_config.hf_text_config
            heads = (config.linear_num_key_heads, config.linear_value_head_dim)
            if getattr(config, TILED):
                return PackedLinearMethod(TiledHeadsFormat(*heads))
        return PackedLinearMethod(GgufFormat())
