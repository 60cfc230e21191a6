"""AWQ checkpoints in the GEMM layout."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.auto_awq import (
    AutoAWQConfig,
    AutoAWQMarlinLinearMethod,
)
from vllm.model_executor.layers.quantization.utils.marlin_utils import (
    check_marlin_supported,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from platform_plugins.kernels.quantized.weight import PackedWeight
from platform_plugins.quantization.integers import IntegerFormat
from platform_plugins.quantization.stock import (
    closing_holes,
    packed_method,
    refuse_reordered,
    why_not_stock,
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
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if not self._is_quantized(layer, prefix):
            return super().get_quant_method(layer, prefix)
        refuse_reordered(prefix)
        weight_format = AwqFormat(self.weight_bits, self.group_size)
        if why := why_not_stock(layer, weight_format):
            return packed_method(layer, [weight_format], why)
        if not isinstance(layer, RoutedExperts) and closing_holes():
            if not check_marlin_supported(
                self.quant_type, self.group_size, self.zero_point
            ):
                why = "vLLM's kernel for these settings sums in 16 bits"
                return packed_method(layer, [weight_format], why)
            # Despite its name, it runs whichever kernel vLLM ranks first. vLLM's own
            # fallback, and its only path on ROCm, keeps partial sums in 16 bits.
            return AutoAWQMarlinLinearMethod(self)
        return super().get_quant_method(layer, prefix)

    def _is_quantized(self, layer: torch.nn.Module, prefix: str) -> bool:
        is_head = isinstance(layer, ParallelLMHead) and self.lm_head_quantized
        if not (is_head or isinstance(layer, LinearBase | RoutedExperts)):
            return False
        fused = {} if isinstance(layer, RoutedExperts) else self.packed_modules_mapping
        skipped = self.modules_to_not_convert
        return not is_layer_skipped(prefix, skipped, fused, match_mode="substring")
