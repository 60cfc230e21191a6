"""What a checkpoint format supplies: the way from its tensors to a PackedWeight."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from platform_plugins.kernels.quantized.dequantize import FLOAT_TYPES, as_packed
from platform_plugins.kernels.quantized.weight import PackedWeight
from platform_plugins.quantization.errors import CheckpointError


class WrongShape(CheckpointError):
    features: tuple[int, ...] = ()
    """The outputs and inputs that the config gives its module."""


class WeightFormat(ABC):
    tensor_names: tuple[str, ...]
    """The tensors that every module in this format has, by the end of their names."""
    extra_names: tuple[str, ...] = ()
    """Tensors that a module may have, and that `decode` does not need."""
    synonyms: ClassVar[Mapping[str, str]] = {}
    """What other writers call some of `tensor_names`."""

    def dtype_of(self, name: str) -> torch.dtype | None:
        """None is the model's. vLLM warns of each tensor that this would not hold."""
        return None

    @abstractmethod
    def decode(
        self, tensors: Mapping[str, torch.Tensor], out_features: int, in_features: int
    ) -> PackedWeight:
        """One whole module, before tensor parallel splits it."""

    def check_extra(self, name: str, tensor: torch.Tensor) -> None:  # noqa: B027
        """Raises if one of `extra_names` says something that `decode` would ignore."""


@dataclass(frozen=True)
class FloatFormat(WeightFormat):
    """A module that was left unquantized, beside quantized ones in the same layer."""

    tensor_names = ("weight",)

    def decode(
        self, tensors: Mapping[str, torch.Tensor], out_features: int, in_features: int
    ) -> PackedWeight:
        shape = (out_features, in_features)
        return as_packed(expect(tensors, "weight", shape, tuple(FLOAT_TYPES.values())))


def expect(
    tensors: Mapping[str, torch.Tensor],
    name: str,
    shape: tuple[int, ...],
    dtypes: Sequence[torch.dtype],
    because: str = "the model's config",
) -> torch.Tensor:
    tensor = tensors[name]
    if tensor.shape != shape:
        raise WrongShape(
            f"{name} has shape {list(tensor.shape)}, but {because} needs {list(shape)}"
        )
    if tensor.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise CheckpointError(f"{name} is {tensor.dtype}, but must be {allowed}")
    return tensor
