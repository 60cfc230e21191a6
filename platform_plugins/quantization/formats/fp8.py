"""FP8 checkpoints, with a scale for each tensor, channel or block."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from platform_plugins.host import host
from platform_plugins.kernels.quantized.weight import FP8, PackedWeight
from platform_plugins.quantization.formats.base import expect
from platform_plugins.quantization.formats.small_floats import (
    SmallFloatFormat,
    one_for_each_row,
    with_nans_of,
)
from platform_plugins.quantization.stock import choose_method, unquantized_method

_SCALES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class Fp8Format(SmallFloatFormat):
    """weight: [out, in]. weight_scale: one, one for each row, or one for each block."""

    block: tuple[int, ...] = ()
    """Its rows and columns. Those at the edges may be short."""

    encoding = FP8
    tensor_names = ("weight", "weight_scale")
    synonyms = {"weight_scale_inv": "weight_scale"}  # it multiplies, all the same

    def decode(
        self, tensors: Mapping[str, torch.Tensor], out_features: int, in_features: int
    ) -> PackedWeight:
        shape = (out_features, in_features)
        weight = expect(tensors, "weight", shape, (torch.float8_e4m3fn,))
        if self.block:
            scales = self._in_groups(tensors, *shape)
        else:
            scales = one_for_each_row(tensors, "weight_scale", out_features)
        return PackedWeight(FP8, weight.view(torch.uint8), with_nans_of(weight, scales))

    def _in_groups(
        self, tensors: Mapping[str, torch.Tensor], out_features: int, in_features: int
    ) -> torch.Tensor:
        rows, columns = self.block
        shape = (math.ceil(out_features / rows), math.ceil(in_features / columns))
        because = f"a config with blocks of {rows} x {columns}"
        scales = expect(tensors, "weight_scale", shape, _SCALES, because).float()
        starts = torch.arange(0, in_features, math.gcd(in_features, columns))
        in_groups = scales[:, starts.to(scales.device) // columns]
        return in_groups.repeat_interleave(rows, dim=0)[:out_features]


class Fp8Config(fp8.Fp8Config):
    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        is_experts = isinstance(layer, RoutedExperts)
        weight_format = Fp8Format(tuple(self.weight_block_size or ()))
        is_read = isinstance(layer, LinearBase) or (is_experts and not self.store_dtype)
        stock = partial(super().get_quant_method, layer, prefix)
        if not is_read:
            return stock()
        fused, mode = self.packed_modules_mapping, self.ignored_layers_match_mode
        if is_layer_skipped(prefix, self.ignored_layers, fused, match_mode=mode):
            return stock() if host().has_stock_gemms else unquantized_method(layer)
        return choose_method(layer, [weight_format], stock)
