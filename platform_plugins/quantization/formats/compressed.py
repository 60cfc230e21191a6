"""compressed-tensors checkpoints whose weights have 4 or 8 bits."""

import copy
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors import (
    compressed_tensors,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.config import get_safetensors_params_metadata

from platform_plugins.host import host
from platform_plugins.kernels.quantized.weight import PackedWeight
from platform_plugins.quantization.formats import nvfp4
from platform_plugins.quantization.formats.base import (
    CheckpointError,
    FloatFormat,
    WeightFormat,
)
from platform_plugins.quantization.formats.fp8 import Fp8Format
from platform_plugins.quantization.formats.integers import IntegerFormat
from platform_plugins.quantization.formats.mxfp4 import Mxfp4Format
from platform_plugins.quantization.formats.small_floats import SmallFloatFormat
from platform_plugins.quantization.layers.experts import projection_names
from platform_plugins.quantization.stock import (
    choose_method,
    packed_method,
    refuse_reordered,
)

_CACHE_SCALE = re.compile(r"\.[qkv]_(scale|zero_point)$")


class CompressedFormat(IntegerFormat):
    """weight_packed: [out, in / per_word]. weight_scale: [out, groups].
    weight_zero_point: [out / per_word, groups]. weight_g_idx: [in]."""

    extra_names = ("weight_shape",)

    @property
    def tensor_names(self) -> tuple[str, ...]:  # type: ignore[override]
        needed = {
            "weight_zero_point": not self.symmetric,
            "weight_g_idx": self.act_order,
        }
        return ("weight_packed", "weight_scale", *(n for n in needed if needed[n]))

    def decode(
        self, tensors: Mapping[str, torch.Tensor], out_features: int, in_features: int
    ) -> PackedWeight:
        groups, per_word = self.num_groups(in_features), self.per_word
        words = self.words(
            tensors, "weight_packed", out_features, in_features / per_word
        )
        scales = self.scales(tensors, "weight_scale", out_features, groups)
        zeros = None
        if not self.symmetric:
            zeros = self.words(
                tensors, "weight_zero_point", out_features / per_word, groups
            )
            zeros = self.unpack(zeros.T)[:, :out_features].T
        order = self.column_order(tensors, "weight_g_idx", in_features)
        return self.packed(self.unpack(words)[:, :in_features], scales, zeros, order)


class CompressedConfig(compressed_tensors.CompressedTensorsConfig):
    act_order: bool
    packed_embedding: str | None = None
    """Its name in the checkpoint."""
    _ties_packed_head = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "CompressedConfig":
        # The library has dropped group act-order, but many published models have it.
        config, act_order = copy.deepcopy(config), False
        for group in config.get("config_groups", {}).values():
            weights = group.get("weights") or {}
            if str(weights.get("actorder")).lower() in ("group", "dynamic", "true"):
                weights["actorder"], act_order = None, True
        self = super().from_config(config)
        self.act_order = act_order
        return self

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        mapper = super().get_checkpoint_weight_mapper()
        if host().has_stock_gemms:
            return mapper
        # No cache is quantized here, and a scale for each head would have no place.
        return WeightsMapper(orig_to_new_regex={_CACHE_SCALE: None}) | mapper

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """Only the tensors tell whether the embedding and the head are quantized."""
        schemes = self.target_scheme_map
        if "lm_head" in self.ignore and not any("mbed" in target for target in schemes):
            return
        tensors = get_safetensors_params_metadata(model_name, revision=revision)
        packed = [
            n.removesuffix(".weight_scale")
            for n in tensors
            if n.endswith(".weight_scale")
        ]
        self.packed_embedding = next(
            (n for n in packed if n.endswith("embed_tokens")), None
        )
        if any(name.endswith("lm_head") for name in packed):
            if "Linear" in schemes:
                schemes.setdefault("ParallelLMHead", schemes["Linear"])
            for config in (hf_config, hf_config.get_text_config()):
                config.tie_word_embeddings = False
        elif self.packed_embedding:
            self._ties_packed_head = getattr(hf_config, "tie_word_embeddings", False)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if self._ties_packed_head and isinstance(layer, VocabParallelEmbedding):
            # The head shares the embedding's weights, and so its format.
            embedding = torch.nn.Embedding(0, 0)
            shared = self._format(
                self.get_scheme_dict(embedding, self.packed_embedding)
            )
            return packed_method(layer, [shared], "vLLM cannot tie a packed embedding")
        if formats := self._mixed_formats(layer, prefix):
            return packed_method(layer, formats, "vLLM gives a fused layer one format")
        scheme = self._scheme_of(layer, prefix)
        if scheme is None:
            if isinstance(layer, RoutedExperts) and not host().has_stock_gemms:
                return None
            return super().get_quant_method(layer, prefix)
        if unsupported := self._unsupported(scheme):
            if host().has_stock_gemms and not self.act_order:
                return super().get_quant_method(layer, prefix)
            raise CheckpointError(
                f"Cannot serve {prefix} on {host().hardware().name}: it has "
                f"{unsupported}. W4A16, W8A16, FP8, MXFP4 and NVFP4 would work."
            )
        weight_format = self._format(scheme)
        if not scheme["weights"].symmetric:
            refuse_reordered(prefix)
        if getattr(weight_format, "act_order", False):
            return packed_method(layer, [weight_format], "vLLM does not read act-order")
        stock = partial(super().get_quant_method, layer, prefix)
        # This is the one format that vLLM starts in float32.
        takes_float32 = host().stock_gemms_take_float32
        return choose_method(layer, [weight_format], stock, takes_float32)

    def _format(self, scheme: Mapping[str, Any]) -> CompressedFormat | SmallFloatFormat:
        weights = scheme["weights"]
        if small_floats := _small_floats(weights):
            return small_floats
        grouped = weights.strategy == "group"
        return CompressedFormat(
            bits=weights.num_bits,
            group_size=weights.group_size if grouped else -1,
            symmetric=weights.symmetric,
            act_order=self.act_order and grouped,
        )

    def _mixed_formats(self, layer: Any, prefix: str) -> list[WeightFormat]:
        """One for each shard of a fused layer, if they differ and we read them all."""
        parent, dot, name = prefix.rpartition(".")
        shards = (
            self.packed_modules_mapping.get(name, ())
            if isinstance(layer, LinearBase)
            else ()
        )
        schemes = [self._scheme_of(layer, parent + dot + shard) for shard in shards]
        if any(scheme and self._unsupported(scheme) for scheme in schemes):
            return []
        formats: list[WeightFormat] = [
            self._format(s) if s else FloatFormat() for s in schemes
        ]
        return formats if len(set(formats)) > 1 else []

    def _scheme_of(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            prefix = f"{prefix}.0.{next(iter(projection_names(layer).values()))}"
        elif not isinstance(layer, LinearBase | VocabParallelEmbedding):
            return None
        scheme = self.get_scheme_dict(layer, prefix)
        return scheme if scheme and scheme.get("weights") else None

    @property
    def _rotates_activations(self) -> bool:
        """Other transforms are folded into the weights, or cancel in attention."""
        groups = self.transform_config.config_groups if self.transform_config else {}
        return any(
            step.location in ("input", "output")
            for group in groups.values()
            for step in group.apply
        )

    def _unsupported(self, scheme: Mapping[str, Any]) -> str | None:
        weights = scheme["weights"]
        if _small_floats(weights) and not self._rotates_activations:
            return None
        found = {
            "quantized activations": scheme.get("input_activations"),
            "a transform_config that rotates activations": self._rotates_activations,
            f"{weights.type} weights of this kind": weights.type != "int",
            f"num_bits={weights.num_bits}": weights.num_bits not in (4, 8),
            f"strategy={weights.strategy}": weights.strategy
            not in ("group", "channel"),
            f"format={scheme['format']}": scheme["format"] != "pack-quantized",
        }
        return " and ".join(name for name, present in found.items() if present) or None


def _small_floats(weights: Any) -> SmallFloatFormat | None:
    if weights.type != "float" or not weights.symmetric:
        return None
    if weights.num_bits == 4:
        return {16: nvfp4.COMPRESSED, 32: Mxfp4Format()}.get(weights.group_size)
    if weights.num_bits == 8 and weights.strategy in ("tensor", "channel", "block"):
        return Fp8Format(tuple(weights.block_structure or ()))
    return None
