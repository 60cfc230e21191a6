"""AWQ checkpoints in the GEMM layout."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.auto_awq import (
    AutoAWQConfig,
    AutoAWQLinearMethod,
    AutoAWQMarlinLinearMethod,
)
from vllm.model_executor.layers.quantization.utils.marlin_utils import (
    check_marlin_supported,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from platform_plugins.kernels.quantized.weight import PackedWeight
from platform_plugins.quantization.formats.integers import IntegerFormat
from platform_plugins.quantization.formats.settings import readable
from platform_plugins.quantization.stock import (
    choose_method,
    demands_fp32_sums,
    packed_method,
    refuse_reordered,
    stock_sums_in_fp32,
    wants_fp32_sums,
)

# Where a word keeps each of its eight output channels.
_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


class AwqFormat(IntegerFormat):
    """qweight: [in, out / 8]. qzeros: [groups, out / 8]. scales: [groups, out]."""

    tensor_names = ("qweight", "qzeros", "scales")

    def decode(
        self, tensors: Mapping[str, torch.Tensor], out_features: int, in_features: int
    ) -> PackedWeight:
        groups = self.num_groups(in_features)
        integers, zeros = (
            self.unpack(self.words(tensors, name, rows, out_features / 8))
            .view(rows, -1, 8)[..., _PLACES]
            .flatten(1)
            for name, rows in (("qweight", in_features), ("qzeros", groups))
        )
        scales = self.scales(tensors, "scales", groups, out_features)
        return self.packed(integers.T, scales.T, zeros.T, order=None)


class AwqConfig(AutoAWQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> AutoAWQConfig:
        if (settings := readable(config, "awq")) is None:
            return AutoAWQConfig.from_config(config)
        return super().from_config(settings)

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if not self._is_quantized(layer, prefix):
            return super().get_quant_method(layer, prefix)
        refuse_reordered(prefix)
        weight_format = AwqFormat(self.weight_bits, self.group_size)
        stock = partial(self._vllms_method, layer, prefix, weight_format)
        if (
            demands_fp32_sums()
            and not isinstance(layer, RoutedExperts)
            and not self._fits_integer_kernels()
        ):
            why = "vLLM's kernel for these settings sums in 16 bits"
            return packed_method(layer, [weight_format], why)
        return choose_method(layer, [weight_format], stock)

    def _vllms_method(self, layer: Any, prefix: str, weight_format: AwqFormat) -> Any:
        method = super().get_quant_method(layer, prefix)
        # vLLM's fallback, and on 0.35 its only path on ROCm, sums in 16 bits.
        if not (isinstance(method, AutoAWQLinearMethod) and wants_fp32_sums()):
            return method
        if isinstance(layer, LinearBase):
            has_other = stock_sums_in_fp32(layer, weight_format)
        else:  # a head has no sizes yet
            has_other = demands_fp32_sums()
        if has_other and self._fits_integer_kernels():
            # Despite its name, it runs whichever kernel vLLM ranks first.
            return AutoAWQMarlinLinearMethod(self)
        return method

    def _fits_integer_kernels(self) -> bool:
        return check_marlin_supported(self.quant_type, self.group_size, self.zero_point)

    def _is_quantized(self, layer: torch.nn.Module, prefix: str) -> bool:
        is_head = isinstance(layer, ParallelLMHead) and self.lm_head_quantized
        if not (is_head or isinstance(layer, LinearBase | RoutedExperts)):
            return False
        fused = {} if isinstance(layer, RoutedExperts) else self.packed_modules_mapping
        skipped = self.modules_to_not_convert
        return not is_layer_skipped(prefix, skipped, fused, match_mode="substring")
