"""auto-round's checkpoints, which hold GPTQ's or AWQ's tensors. vLLM calls it inc."""

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.utils.marlin_utils import (
    MARLIN_SUPPORTED_GROUP_SIZES,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from platform_plugins.host import host
from platform_plugins.quantization.formats.awq import AwqFormat
from platform_plugins.quantization.formats.base import CheckpointError
from platform_plugins.quantization.formats.gptq import GptqFormat
from platform_plugins.quantization.formats.integers import IntegerFormat
from platform_plugins.quantization.stock import (
    choose_method,
    demands_fp32_sums,
    packed_method,
    refuse_reordered,
)


class AutoRoundConfig(INCConfig):
    zeros_are_one_low: bool

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "AutoRoundConfig":
        # Its own layout, which vLLM refuses, is GPTQ's with true zero points.
        is_own = config.get("packing_format") == "auto_round"
        as_gptq = {"packing_format": "auto_round:auto_gptq"} if is_own else {}
        self = super().from_config(config | as_gptq)
        self.zeros_are_one_low = not is_own
        return self

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts):
            return super().get_quant_method(layer, prefix)
        settings = self.config_parser.resolve(layer, prefix)
        names = {prefix, f"model.{prefix}"}
        is_plain = names & getattr(
            self, "checkpoint_unquantized_modules", set()
        ) or any(
            (self.extra_config or {}).get(name, {}).get("bits", 0) >= 16
            for name in names
        )
        if is_plain or not settings.quantized:
            return super().get_quant_method(layer, prefix)
        if weight_format := self._format(settings):
            refuse_reordered(prefix)
            if why := self._why_ours(weight_format):
                return packed_method(layer, [weight_format], why)
            stock = partial(super().get_quant_method, layer, prefix)
            return choose_method(layer, [weight_format], stock)
        if not host().has_stock_gemms:
            raise CheckpointError(
                f"Cannot serve {prefix} on {host().hardware().name}: it has "
                f"{settings.bits} bits of {settings.data_type}, packed as "
                f"{self.packing_format}. Integers of 4 or 8 bits would work."
            )
        return super().get_quant_method(layer, prefix)

    def _format(self, settings: Any) -> IntegerFormat | None:
        if settings.data_type != "int" or settings.bits not in (4, 8):
            return None
        if "awq" in self.packing_format:
            return AwqFormat(4, settings.group_size) if settings.bits == 4 else None
        return GptqFormat(
            settings.bits,
            settings.group_size,
            settings.sym,
            zeros_are_one_low=self.zeros_are_one_low,
        )

    def _why_ours(self, weight_format: IntegerFormat) -> str | None:
        is_gptq = isinstance(weight_format, GptqFormat)
        if is_gptq and not weight_format.symmetric:
            return "vLLM does not read its zero points"
        is_odd = weight_format.group_size not in MARLIN_SUPPORTED_GROUP_SIZES
        if is_odd and demands_fp32_sums():
            return "vLLM refuses such groups, or sums them in 16 bits"
        return None
