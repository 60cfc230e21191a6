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

from platform_plugins.guards.tracing import epsilon_name

_MARKED = re.compile(r"(w13_|w2_)?(weight|qweight|weight_packed|scales|qzeros)")
_MARKERS = {
    torch.float16: torch.nan,
    torch.bfloat16: torch.nan,
    torch.float32: torch.nan,
    torch.int32: 0x5A3C96E1,
}


@dataclass
class Canary:
    module: str
    parameter: str
    shard: int
    """Which of a fused layer's shards, or which expert."""
    cell: torch.Tensor
    original: torch.Tensor

    def survived(self) -> bool:
        """Whether it is still there, in which case it is taken out again."""
        cell = self.cell
        there = (
            cell.isnan() if cell.is_floating_point() else cell == _MARKERS[cell.dtype]
        )
        if there:
            cell.copy_(self.original)
        return bool(there)


def plant(model: torch.nn.Module, prefix: str, with_head: bool) -> list[Canary]:
    canaries, seen = [], set()
    for name, module in _required_modules(model, prefix, with_head):
        for leaf, parameter in module.named_parameters(recurse=False):
            marker = _MARKERS.get(parameter.dtype)
            if marker is None or not _MARKED.fullmatch(leaf) or id(parameter) in seen:
                continue
            seen.add(id(parameter))  # a tied head is its embedding
            if parameter.is_meta or not parameter.numel():
                continue
            for shard, cell in enumerate(_first_cells(module, parameter)):
                canaries.append(Canary(name, leaf, shard, cell, cell.clone()))
                cell.fill_(marker)
    return canaries


def _required_modules(
    model: torch.nn.Module, prefix: str, with_head: bool
) -> Iterator[tuple[str, Any]]:
    modules = dict(model.named_modules(prefix=prefix))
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
            required = bool(
                re.search(r"\.\d+\.", name)
            )  # in a block, not an extra head
        else:
            required = isinstance(module, VocabParallelEmbedding) or bool(
                epsilon_name(module)
            )
        if required and not name.startswith(optional):
            yield name, module


def _first_cells(module: Any, parameter: Any) -> list[torch.Tensor]:
    data = parameter.data
    if isinstance(module, RoutedExperts):
        return [expert[(0,) * expert.ndim] for expert in data]
    sizes = getattr(module, "output_partition_sizes", None) or [1]
    dim = getattr(parameter, "output_dim", None)
    if dim is None:
        return [data[(0,) * data.ndim]]
    # By proportion, since several outputs may be packed into each element.
    starts = [sum(sizes[:i]) * data.shape[dim] // sum(sizes) for i in range(len(sizes))]
    return [
        data.select(dim, start)[(0,) * (data.ndim - 1)]
        for start, size in zip(starts, sizes, strict=True)
        if size
    ]
