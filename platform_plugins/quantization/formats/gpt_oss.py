"""gpt-oss, whose experts vLLM serves only in bfloat16, and only with Triton."""

import re
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from platform_plugins.host import host
from platform_plugins.mixing import Stock, patch
from platform_plugins.quantization import gguf
from platform_plugins.quantization.formats.mxfp4 import Mxfp4Format
from platform_plugins.quantization.layers.experts import (
    DOWN,
    GATE,
    UP,
    PackedExpertsMethod,
)
from platform_plugins.quantization.stock import choose_method, packed_method

Weights = Iterable[tuple[str, torch.Tensor]]

_ALL_EXPERTS = re.compile(r"(.*\.experts)\.(w13|w2)_(weight|weight_scale|bias)")
_GGUF_EXPERT = re.compile(r"(.*\.experts)\.([0-9]+)\.(gate|up|down)_proj\.(qweight\w*)")
_SHARDS = {"gate": ("w13", GATE), "up": ("w13", UP), "down": ("w2", DOWN)}


class GptOssConfig(GptOssMxfp4Config):
    @classmethod
    def get_min_capability(cls) -> int:
        return 75

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        stock = partial(super().get_quant_method, layer, prefix)
        if not isinstance(layer, RoutedExperts):
            return stock()
        dtype = get_current_vllm_config().model_config.dtype
        if host().has_stock_gemms and dtype != torch.bfloat16:
            why = "vLLM's kernels for MXFP4 experts need bfloat16"
            return packed_method(layer, [Mxfp4Format()], why)
        return choose_method(layer, [Mxfp4Format()], stock)


@cache
def patch_loading() -> None:
    """The model copies its experts into parameters, passing over their loaders."""
    from vllm.model_executor.models.gpt_oss import GptOssModel

    @patch(GptOssModel, "load_weights")
    def load_our_experts_apart(stock: Stock, self: Any, weights: Weights) -> Any:
        ours: set[str] = set()
        return stock(self, _without_our_experts(self, weights, ours)) | ours

    @patch(ParallelLMHead, "__init__")
    def give_quant_config(stock: Stock, self: Any, *args: Any, **kwargs: Any) -> None:
        config = get_current_vllm_config().quant_config
        if config and config.get_name() == gguf.METHOD and len(args) == 2:
            kwargs.setdefault("quant_config", config)
        stock(self, *args, **kwargs)


def _without_our_experts(
    model: Any, weights: Weights, loaded: set[str]
) -> Iterator[Any]:
    modules = dict(model.named_modules())
    for name, tensor in weights:
        match = _ALL_EXPERTS.fullmatch(name)
        layer = match and modules.get(f"{match[1]}.routed_experts")
        if match and layer and isinstance(layer.quant_method, PackedExpertsMethod):
            _load(layer, match[2], match[3], tensor)
            loaded.add(f"{match[1]}.routed_experts.{match[2]}_{match[3]}")
        elif match := _GGUF_EXPERT.fullmatch(name):
            parent, expert, part, leaf = match.groups()
            side, shard = _SHARDS[part]
            # Another stage of the pipeline has the layers that are missing.
            if layer := modules.get(f"{parent}.routed_experts"):
                param = getattr(layer, f"{side}_{leaf}")
                param.weight_loader(param, tensor, leaf, shard, int(expert))
        else:
            # vLLM renames the embedding only if its tensor is called "weight".
            yield name.replace("embed_tokens.qweight", "embedding.qweight"), tensor


def _load(layer: Any, side: str, leaf: str, experts: torch.Tensor) -> None:
    if leaf == "weight" and experts.dtype == torch.uint8:
        leaf, experts = "weight_packed", experts.flatten(2)
    elif leaf == "weight":
        experts = experts.mT
    param = getattr(layer, f"{side}_{leaf}")
    for expert, rows in enumerate(experts):
        shards = {DOWN: rows} if side == "w2" else {GATE: rows[0::2], UP: rows[1::2]}
        for shard, tensor in shards.items():
            param.weight_loader(param, tensor, leaf, shard, expert)
