"""GPTQ checkpoints, with the variants that vLLM refuses: act-order and zero points."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.utils.gptq_utils import (
    is_layer_gptq_quantized,
    is_moe_layer_gptq_quantized,
    match_dynamic_override,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper

from platform_plugins.host import host
from platform_plugins.kernels.quantized.weight import PackedWeight
from platform_plugins.quantization.formats.base import (
    FloatFormat,
    WeightFormat,
)
from platform_plugins.quantization.formats.integers import IntegerFormat
from platform_plugins.quantization.formats.settings import readable
from platform_plugins.quantization.layers.experts import projection_names
from platform_plugins.quantization.stock import (
    choose_method,
    packed_method,
    refuse_reordered,
    unquantized_method,
)


@dataclass(frozen=True)
class GptqFormat(IntegerFormat):
    """qweight: [in / per_word, out]. qzeros: [groups, out / per_word].
    scales: [groups, out]. g_idx: [in], each column's group."""

    zeros_are_one_low: bool = True
    """True of the original format, and false of "gptq_v2"."""

    @property
    def tensor_names(self) -> tuple[str, ...]:  # type: ignore[override]
        needed = {"qzeros": not self.symmetric, "g_idx": self.act_order}
        return ("qweight", "scales", *(name for name in needed if needed[name]))

    @property
    def extra_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple({"qzeros", "g_idx"} - set(self.tensor_names))

    def decode(
        self, tensors: Mapping[str, torch.Tensor], out_features: int, in_features: int
    ) -> PackedWeight:
        groups = self.num_groups(in_features)
        words = self.words(
            tensors, "qweight", in_features / self.per_word, out_features
        )
        scales = self.scales(tensors, "scales", groups, out_features)
        zeros = None
        if not self.symmetric:
            zeros = self.words(tensors, "qzeros", groups, out_features / self.per_word)
            if self.zeros_are_one_low:
                # GPTQModel subtracts from the whole word, so a zero point of 0 has
                # borrowed from its neighbour. Adding to the whole word repays it.
                zeros = zeros + (0x11111111 if self.bits == 4 else 0x01010101)
            zeros = self.unpack(zeros)[:, :out_features].T
        order = self.column_order(tensors, "g_idx", in_features)
        return self.packed(
            self.unpack(words.T)[:, :in_features], scales.T, zeros, order
        )


class GptqConfig(AutoGPTQConfig):
    settings: dict[str, Any]
    beyond_vllm: bool
    """Whether any module has act-order or zero points. Then we serve them all."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> AutoGPTQConfig:
        if (settings := readable(config, "gptq")) is None:
            return AutoGPTQConfig.from_config(config)
        config = settings
        rules: dict[str, dict[str, Any]] = config.get("dynamic") or {}
        formats = [_format(config), *(_format(config | r) for r in rules.values())]
        beyond_vllm = any(f.act_order or not f.symmetric for f in formats)
        tame = {"sym": True, "desc_act": False, "dynamic": {}} if beyond_vllm else {}
        self = super().from_config(config | tame)
        self.settings, self.beyond_vllm = config, beyond_vllm
        return self

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        # vLLM's drops every g_idx, and its own layers have no place for one.
        if self.beyond_vllm or not host().has_stock_gemms:
            return WeightsMapper()
        return super().get_checkpoint_weight_mapper()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            modules = [
                f"{prefix}.0.{name}" for name in projection_names(layer).values()
            ]
        elif isinstance(layer, LinearBase):
            parent, dot, name = prefix.rpartition(".")
            shards = self.packed_modules_mapping.get(name, [name])
            modules = [parent + dot + shard for shard in shards]
        elif isinstance(layer, ParallelLMHead) and self.lm_head_quantized:
            modules = [prefix]
        else:
            return None

        formats = [self._format_of(layer, prefix, module) for module in modules]
        if not any(isinstance(f, GptqFormat) for f in formats):
            return unquantized_method(layer)
        refuse_reordered(prefix)
        if self.beyond_vllm:
            why = "vLLM does not read GPTQ with act-order or zero points"
        elif any(f != self._format_of(layer, prefix, prefix) for f in formats):
            why = "vLLM applies `dynamic` rules only to a fused layer as a whole"
        else:
            stock = partial(super().get_quant_method, layer, prefix)
            return choose_method(layer, formats, stock)
        return packed_method(layer, formats, why)

    def _format_of(self, layer: Any, prefix: str, module: str) -> WeightFormat:
        listed = self.modules_in_block_to_quantize
        if isinstance(layer, RoutedExperts):
            # vLLM's MiniMax-M2 says "mlp" for its checkpoint's "block_sparse_moe".
            names = (prefix, prefix.replace(".mlp.", ".block_sparse_moe."))
            in_checkpoint = any(is_moe_layer_gptq_quantized(n, listed) for n in names)
        else:
            fused = module == prefix and self.packed_modules_mapping
            in_checkpoint = isinstance(layer, ParallelLMHead) or (
                is_layer_gptq_quantized(module, listed, fused or {})
            )
            # GLM-4's checkpoint has gate_up_proj fused already.
            in_checkpoint |= any(f".{prefix}".endswith(f".{name}") for name in listed)
        # A rule can name the checkpoint's module, or vLLM's fused layer.
        dynamic = self.settings.get("dynamic") or {}
        rule = match_dynamic_override(dynamic, module)
        if rule is None:
            rule = match_dynamic_override(dynamic, prefix)
        if rule is False or not in_checkpoint:
            return FloatFormat()
        return _format(self.settings | (rule or {}))


def _format(settings: Mapping[str, Any]) -> GptqFormat:
    return GptqFormat(
        bits=settings["bits"],
        group_size=settings["group_size"],
        symmetric=settings["sym"],
        act_order=settings["desc_act"] and settings["group_size"] != -1,
        zeros_are_one_low=settings.get("checkpoint_format") != "gptq_v2",
    )
