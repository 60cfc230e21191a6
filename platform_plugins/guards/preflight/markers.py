"""Finds weights that no tensor of the checkpoint filled.

vLLM counts a fused layer as loaded once any of its shards is, and does not count a
layer with a quantization method at all. So each shard gets a marker before loading.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from platform_plugins.guards.shared.held_model import language_model
from platform_plugins.guards.shared.tracing import epsilon_name

_MARKED = re.compile(r"(w13_|w2_)?(weight|qweight|weight_packed|scales|qzeros|bias)")
_MARKERS = {
    torch.float16: torch.nan,
    torch.bfloat16: torch.nan,
    torch.float32: torch.nan,
    torch.int32: 0x5A3C96E1,
    # Held as bytes, which every device can index. This one is NaN.
    torch.float8_e4m3fn: 0x7F,
    torch.float8_e5m2: 0x7F,
}


@dataclass(frozen=True)
class Unfilled:
    module: str
    parameter: str
    shard: int
    """Which of a fused layer's shards, or which expert."""


class Marker:
    """A marker in the first element of each of a parameter's shards."""

    def __init__(self, name: str, module: Any, leaf: str, in_encoder: bool) -> None:
        self.in_encoder = in_encoder
        self._name, self._module, self._leaf = name, module, leaf
        parameter = getattr(module, leaf)
        self._data, self._cells = parameter.data, _first_cells(module, parameter)
        self._marker = _MARKERS[parameter.dtype]
        if parameter.element_size() == 1:
            self._data = self._data.view(torch.uint8)
        self._originals = self._data[self._cells]
        self._data[self._cells] = self._marker

    def collect(self) -> list[Unfilled]:
        """Takes out the markers that are still there."""
        parameter = getattr(self._module, self._leaf, None)
        if parameter is None or parameter.data_ptr() != self._data.data_ptr():
            return []  # the loader put another tensor in its place
        cells = self._data[self._cells]
        there = cells.isnan() if cells.is_floating_point() else cells == self._marker
        self._data[self._cells] = torch.where(there, self._originals, cells)
        shards = [i for i, flag in enumerate(there.tolist()) if flag]
        return [Unfilled(self._name, self._leaf, shard) for shard in shards]


def plant(model: torch.nn.Module, is_whole: bool, with_head: bool) -> list[Marker]:
    """Unless `is_whole`, only in the blocks' projections."""
    markers, seen = [], set()
    language = set(language_model(model).modules())
    for name, module in _required_modules(model, with_head):
        if not (is_whole or isinstance(module, LinearBase | RoutedExperts)):
            continue
        for leaf, parameter in module.named_parameters(recurse=False):
            markable = parameter.dtype in _MARKERS and _MARKED.fullmatch(leaf)
            is_real = parameter.ndim and parameter.numel() and not parameter.is_meta
            is_needed = markable and not _is_optional(module, leaf)
            if is_needed and is_real and id(parameter) not in seen:
                seen.add(id(parameter))  # a tied head is its embedding
                markers.append(Marker(name, module, leaf, module not in language))
    return markers


def collect(planted: list[Marker]) -> list[Unfilled]:
    found = {marker: marker.collect() for marker in planted}
    # A checkpoint that is served for its text may have no encoders at all.
    has_encoders = any(c.in_encoder and not shards for c, shards in found.items())
    wanted = (c for c in planted if has_encoders or not c.in_encoder)
    return [shard for marker in wanted for shard in found[marker]]


def _required_modules(
    model: torch.nn.Module, with_head: bool
) -> Iterator[tuple[str, Any]]:
    modules = dict(model.named_modules())
    # A layer that reads another's cache has no K or V of its own.
    optional = tuple(
        name.rpartition(".")[0] + "."
        for name, module in modules.items()
        if getattr(module, "kv_sharing_target_layer_name", None)
    )
    for name, module in modules.items():
        if isinstance(module, ParallelLMHead):
            required = with_head
        elif isinstance(module, LinearBase | RoutedExperts):
            # In a block or between an encoder and the text, and not an extra head.
            required = bool(re.search(r"\.\d+\.|projector\.|merger\.", name))
        else:
            required = isinstance(module, VocabParallelEmbedding) or bool(
                epsilon_name(module)
            )
        if required and not name.startswith(optional):
            yield name, module


def _is_optional(module: Any, leaf: str) -> bool:
    """Whether the layer is right without it, and has it only in case a file does."""
    if leaf.endswith("qzeros"):  # vLLM's GPTQ is symmetric
        return "GPTQ" in type(module.quant_method).__name__
    if not leaf.endswith("bias"):
        return False
    if isinstance(module, RoutedExperts):
        return not module.moe_config.has_bias
    # vllm-ascend gives every RMS norm a bias, if the checkpoint has one for any.
    return any("RMSNorm" in cls.__name__ for cls in type(module).__mro__)


def _first_cells(module: Any, parameter: Any) -> tuple[torch.Tensor, ...]:
    dim, starts = getattr(parameter, "output_dim", None), [0]
    if isinstance(module, RoutedExperts):
        dim, starts = 0, list(range(len(parameter)))
    elif dim is not None and (sizes := getattr(module, "output_partition_sizes", None)):
        # By proportion, since several outputs may be packed into each element.
        length = parameter.shape[dim]
        starts = [
            sum(sizes[:i]) * length // sum(sizes) for i, n in enumerate(sizes) if n
        ]
    index = torch.tensor(starts, device=parameter.device)
    return tuple(index * (axis == (dim or 0)) for axis in range(parameter.ndim))
