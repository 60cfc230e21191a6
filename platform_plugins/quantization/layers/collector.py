"""Gathers each module's tensors as vLLM's loader hands them over, one at a time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from platform_plugins.kernels.quantized.dequantize import unpacks_on
from platform_plugins.kernels.quantized.weight import PackedWeight
from platform_plugins.quantization.formats.base import (
    CheckpointError,
    WeightFormat,
    WrongShape,
)


def add_placeholders(
    layer: torch.nn.Module,
    formats: Iterable[WeightFormat],
    load: Callable[..., Any],
    prefix: str = "",
) -> None:
    """Empty parameters, through which vLLM calls `load(tensor name, param, ...)`."""
    dtypes = {
        name: f.dtype_of(name)
        for f in formats
        for name in (*f.tensor_names, *f.extra_names, *f.synonyms)
    }
    layer._skip_layerwise_reload = True  # type: ignore[assignment]
    for name in sorted(dtypes):
        empty = torch.empty(0, dtype=dtypes[name])
        placeholder = torch.nn.Parameter(empty, requires_grad=False)
        placeholder.weight_loader = partial(load, name)  # type: ignore[attr-defined]
        layer.register_parameter(prefix + name, placeholder)


@contextmanager
def naming(module: str) -> Iterator[None]:
    """Puts the module's name on an error about one of its tensors."""
    try:
        yield
    except CheckpointError as error:
        error.args = (f"Cannot load {module}: {error}.",)
        raise


class Collector:
    """Decodes a module as soon as it is whole, so that few are held unsplit at once."""

    def __init__(self) -> None:
        self._device = torch.get_default_device()
        self._waiting: dict[Hashable, dict[str, torch.Tensor]] = defaultdict(dict)

    def add(
        self,
        module: Hashable,
        weight_format: WeightFormat,
        name: str,
        tensor: torch.Tensor,
        shape: tuple[int, int],
    ) -> PackedWeight | None:
        name = weight_format.synonyms.get(name, name)
        if name in weight_format.extra_names:
            weight_format.check_extra(name, tensor)
            return None
        if name not in weight_format.tensor_names:
            expected = ", ".join(weight_format.tensor_names)
            raise CheckpointError(
                f"it has {name}, but its settings call for {expected}"
            )
        tensors = self._waiting[module]
        # A copy, because some of vLLM's loaders reuse their buffers.
        tensors[name] = tensor.to(unpacks_on(self._device), copy=True)
        if len(tensors) < len(weight_format.tensor_names):
            return None
        try:
            return weight_format.decode(self._waiting.pop(module), *shape)
        except WrongShape as error:
            error.features = shape
            raise

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def missing(self, module: Hashable, weight_format: WeightFormat) -> CheckpointError:
        present = self._waiting.get(module, {})
        names = [name for name in weight_format.tensor_names if name not in present]
        if "weight" in present and present["weight"].element_size() > 1:
            return CheckpointError(
                "its weight is not quantized, but the settings say that it is. Add it "
                "to the modules that the quantization_config is to ignore"
            )
        return CheckpointError(f"the checkpoint lacks its {' and '.join(names)}")

    def keep(self, weight: PackedWeight) -> PackedWeight:
        return weight.to(self._device)


def split_input(weight: PackedWeight, rank: int, world_size: int) -> PackedWeight:
    """One rank's columns, for a layer that tensor parallel splits along its input."""
    size = weight.in_features // world_size
    try:
        return weight.columns(rank * size, (rank + 1) * size)
    except ValueError as error:
        groups = weight.in_features // weight.group_size
        sizes = [str(n) for n in range(1, 17) if groups % n == 0]
        raise CheckpointError(
            f"--tensor-parallel-size {world_size} gives each rank {size} of its "
            f"{weight.in_features} inputs, which splits a group of "
            f"{weight.group_size}. Sizes that work for it: {', '.join(sizes)}"
        ) from error
