"""NVFP4: 4-bit floats, with a float8 for each 16 and one scale for the tensor."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4Config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from platform_plugins.kernels.quantized.weight import NVFP4, PackedWeight
from platform_plugins.quantization.formats.base import expect
from platform_plugins.quantization.formats.small_floats import (
    SmallFloatFormat,
    one_for_each_row,
    with_nans_of,
)
from platform_plugins.quantization.stock import choose_method

# ModelOpt before 0.39 does not list these, and vLLM leaves them unquantized.
_ENCODERS = ("vision_tower", "vision_model", "vit_large_projector")


@dataclass(frozen=True)
class Nvfp4Format(SmallFloatFormat):
    """Pairs: [out, in / 2]. Factors: [out, in / 16]. Then the tensor's scale."""

    tensor_names: tuple[str, str, str]
    scale_divides: bool

    encoding = NVFP4

    def decode(
        self, tensors: Mapping[str, torch.Tensor], out_features: int, in_features: int
    ) -> PackedWeight:
        count, names = self.num_blocks(in_features), self.tensor_names
        pairs = expect(tensors, names[0], (out_features, count * 8), (torch.uint8,))
        factors = expect(
            tensors, names[1], (out_features, count), (torch.float8_e4m3fn,)
        )
        scales = one_for_each_row(tensors, names[2], out_features)
        scales = with_nans_of(factors, 1 / scales if self.scale_divides else scales)
        parts = (factors.view(torch.uint8)[..., None], pairs.unflatten(1, (count, 8)))
        return PackedWeight(NVFP4, torch.cat(parts, -1).flatten(1), scales)


COMPRESSED = Nvfp4Format(("weight_packed", "weight_scale", "weight_global_scale"), True)
MODELOPT = Nvfp4Format(("weight", "weight_scale", "weight_scale_2"), False)


class ModelOptConfig(ModelOptNvFp4Config):
    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [*super().get_supported_act_dtypes(), torch.float32]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        stock = partial(super().get_quant_method, layer, prefix)
        if (
            isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts)
            and not self.is_layer_excluded(prefix)
            and not any(name in prefix for name in _ENCODERS)
        ):
            return choose_method(layer, [MODELOPT], stock)
        return stock()
