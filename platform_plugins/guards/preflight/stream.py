"""Watches a checkpoint's tensors go by, for what vLLM would misread or pass over."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import safe_open
from vllm.model_executor.layers.quantization.utils.gptq_utils import (
    match_dynamic_override,
)

from platform_plugins.guards.preflight import sizes
from platform_plugins.quantization.files import describe_damage, mlx_tensors, names_in

if TYPE_CHECKING:
    from vllm.config import ModelConfig

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
_SCALES = ("weight_scale", "weight_scale_inv")
_KINDS = {
    **dict.fromkeys(("qweight", "qzeros", "scales", "g_idx"), "AWQ or GPTQ"),
    **dict.fromkeys(
        ("weight_packed", "weight_shape", "weight_zero_point"), "compressed-tensors"
    ),
    **dict.fromkeys((*_SCALES, "input_scale"), "FP8 or another scaled format"),
}
_PLAIN = (torch.float16, torch.bfloat16, torch.float32)
# Where each format lists the modules that it leaves alone.
_EXEMPTIONS = {
    "compressed-tensors": "ignore",
    "modelopt": "ignore",
    "fp8": "modules_to_not_convert",
    "awq": "modules_to_not_convert",
    "gptq": "dynamic",
    "auto-round": "extra_config",
}
# How vLLM fails on a fused layer with no `weight`, and what it lists for another.
_WANTS_PACKED = re.compile(r"has no attribute 'data'|qweight|weight_packed")
_LORA = re.compile(r"\.lora_(embedding_)?[AB]\b")
_INPUT_SCALE = re.compile(r"input_(global_)?scale$")
_BLOCKS = r"^(?:model\.|transformer\.)?(?:layers|h)"


class Stream:
    def __init__(
        self, model_config: ModelConfig, is_draft: bool, report: Callable[[str], None]
    ) -> None:
        self._model, self._report = model_config, report
        self._config = model_config.hf_text_config
        self._settings = (
            getattr(model_config.hf_config, "quantization_config", None) or {}
        )
        self._num_blocks = None if is_draft else _most_blocks(model_config)
        self.files: list[str] = []
        self.names: dict[str, torch.dtype] = {}
        self._by_identity: dict[int, str] = {}
        self._last = ""
        self._matrices: set[str] = set()
        self._narrowed: list[str] = []
        self._has_unfit_input_scale = False

    def watch(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors:
            if fault := self._repeated(name) or self._zero_points(name, tensor):
                self._report(fault)
            if self._num_blocks and (fault := self._extra_block(name)):
                self._num_blocks = None
                self._report(fault)
            if _INPUT_SCALE.search(name) and not tensor.float().isfinite().all():
                self._has_unfit_input_scale = True
            self.names[name], self._by_identity[id(tensor)] = tensor.dtype, name
            self._last = name
            if tensor.ndim > 1 and name.endswith(".weight"):
                self._matrices.add(name)
            yield name, tensor

    def may_have_spoilt(self, parameter: str) -> bool:
        """vLLM leaves NaN in the input scales that a checkpoint has no use for."""
        return self._has_unfit_input_scale or not _INPUT_SCALE.search(parameter)

    def report_size(self, tensor: torch.Tensor, why: str) -> None:
        self._report(self.narrowed_without_scale() or f"{self._name_of(tensor)} {why}")

    def note_narrowed(self, tensor: torch.Tensor) -> None:
        self._narrowed.append(self._name_of(tensor))

    def narrowed_without_scale(self, with_head: bool = True) -> str | None:
        names = (n for n in self._narrowed if with_head or "head." not in n)
        return next(filter(None, map(self._left_plain, names)), None)

    def foreign_files(self) -> str | None:
        """Of files that are damaged, or that hold something other than a model."""
        for file in self.files:
            if damage := describe_damage(Path(file)):
                return damage
        names = self._all_names()
        is_pefts = any(".base_layer." in n or "base_model." in n for n in names)
        if is_pefts and (lora := next(filter(_LORA.search, names), None)):
            return (
                f"{lora} belongs to a LoRA adapter that is not merged. Save the model "
                "after PEFT's merge_and_unload(), or serve the base model with "
                "--enable-lora --lora-modules"
            )
        return mlx_tensors(names)

    def explain(self, error: Exception) -> str | None:
        """The cause of one of vLLM's errors, which names none."""
        if fault := self.foreign_files() or self.narrowed_without_scale():
            return fault
        is_homeless = isinstance(error, AttributeError | KeyError | ValueError)
        if is_homeless and (fault := self.unread_format(self._last)):
            return fault
        if _WANTS_PACKED.search(str(error)) and (fault := self._left_plain(self._last)):
            return fault
        count = self._model.get_num_experts()
        field = next(
            (k for k, v in vars(self._config).items() if v == count and "expert" in k),
            "",
        )
        if field and (
            fault := sizes.beyond_the_count(self._last, "experts", field, count)
        ):
            return fault
        # A loader's assertion says neither which tensor nor, often, which sizes.
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            param, tensor = map(frame.f_locals.get, ("param", "loaded_weight"))
            if torch.is_tensor(param) and torch.is_tensor(tensor):
                if hasattr(param, "weight_loader") or param.shape == tensor.shape:
                    return None
                why = sizes.describe(self._config, tensor.shape, param.shape)
                return f"{self._name_of(tensor)} {why}"
        return None

    def unread_format(self, name: str) -> str | None:
        """Of a tensor for which its layer has no place."""
        module, _, leaf = name.rpartition(".")
        if (kind := _KINDS.get(leaf)) is None:
            return None
        kind = "FP8" if self.names.get(f"{module}.weight") in _FLOAT8 else kind
        if method := self._settings.get("quant_method"):
            return f"{name} is in {kind}, which the {method} settings do not give it"
        return f"{name} is in {kind}, but config.json has no quantization_config"

    def unscaled(self, model: torch.nn.Module) -> str | None:
        """vLLM widens a float8 weight without its scale, if the layer takes none."""
        modules = [
            n.removesuffix(".weight")
            for n, d in self.names.items()
            if d in _FLOAT8 and n.endswith(".weight")
        ]
        scales = {m: s for m in modules for s in _SCALES if f"{m}.{s}" in self.names}
        if not scales:
            return None
        if not any("scale" in name for name, _ in model.named_parameters()):
            return self.unread_format(".".join(next(iter(scales.items()))))
        leaf = next(iter(scales.values()))
        bare = (m for m in modules if m not in scales and "proj" in m)
        return next((f"the checkpoint lacks {module}.{leaf}" for module in bare), None)

    def blocks_lacking(self) -> str:
        pattern = re.compile(rf"{_BLOCKS}\.(\d+)\.")
        found = {match[1] for match in map(pattern.match, self.names) if match}
        count = getattr(self._config, "num_hidden_layers", 0)
        is_short = self._num_blocks and 0 < len(found) < count
        return (
            f" (it has {len(found)} layers, and num_hidden_layers is {count})"
            * bool(is_short)
        )

    def _name_of(self, tensor: torch.Tensor) -> str:
        return self._by_identity.get(id(tensor), self._last)

    def _all_names(self) -> list[str]:
        """With those that have yet to go by."""
        others = (name for file in self.files for name in names_in(Path(file)))
        return list(dict.fromkeys([*self.names, *others]))

    def _left_plain(self, name: str) -> str | None:
        """Of a matrix that its layer has refused, or would misread."""
        module, method = name.removesuffix("weight"), self._settings.get("quant_method")
        if self.names.get(name) not in _PLAIN or method not in _EXEMPTIONS:
            return None
        leaves = {n.removeprefix(module) for n in self._all_names()}
        if name not in self._matrices or not leaves.isdisjoint(_KINDS):
            return None
        return (
            f"{name} is not quantized, but the {method} settings say that it is. Add "
            f"its module to {_EXEMPTIONS[method]} in the quantization_config"
        )

    def _extra_block(self, name: str) -> str | None:
        return sizes.beyond_the_count(
            name, _BLOCKS, "num_hidden_layers", self._num_blocks or 0
        )

    def _repeated(self, name: str) -> str | None:
        if name not in self.names:
            return None
        copies = {f: t for f in self.files if (t := _read(f, name)) is not None}
        for file, tensor in copies.items():
            first = next(iter(copies))
            if tensor.shape != copies[first].shape or not torch.equal(
                tensor.float(), copies[first].float()
            ):
                return (
                    f"{first} and {file} both hold {name}, with different values. "
                    "Remove the file that does not belong"
                )
        return None

    def _zero_points(self, name: str, words: torch.Tensor) -> str | None:
        if not name.endswith(".qzeros") or self._settings.get("quant_method") != "gptq":
            return None
        rule = match_dynamic_override(
            self._settings.get("dynamic") or {}, name.removesuffix(".qzeros")
        )
        settings = self._settings | (rule or {})
        if (
            not settings.get("sym", True)
            or not words.numel()
            or settings.get("bits") not in (4, 8)
        ):
            return None
        # The middle, as either version writes it, or nothing. A last word has padding.
        middles = (0x77, 0x88, 0) if settings["bits"] == 4 else (0x7F, 0x80, 0)
        values = words[:, : max(1, words.shape[1] - 1)].contiguous().view(torch.uint8)
        if int(values.min()) == int(values.max()) in middles:
            return None
        return (
            f"{name} holds zero points that are not symmetric, but the settings have "
            'no "sym": false. Add that to the quantization_config in config.json'
        )


def _most_blocks(model_config: ModelConfig) -> int | None:
    """None where a checkpoint may hold more than the config asks for."""
    config = model_config.hf_text_config.to_dict()
    predicts = any(v for k, v in config.items() if re.search("nextn|mtp", k))
    is_cut = "layer" in str(model_config.hf_overrides) or callable(
        model_config.hf_overrides
    )
    is_composite = model_config.is_multimodal_model or model_config.is_encoder_decoder
    if predicts or is_cut or is_composite:
        return None
    return getattr(model_config.hf_text_config, "num_hidden_layers", None)


def _read(file: str, name: str) -> torch.Tensor | None:
    if not file.endswith(".safetensors"):
        return torch.load(file, "cpu", weights_only=True, mmap=True).get(name)
    with safe_open(file, framework="pt") as tensors:
        return tensors.get_tensor(name) if name in set(tensors.keys()) else None
