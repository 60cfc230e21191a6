"""What AWQ, GPTQ and compressed-tensors share: integers in int32 words, by groups."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from platform_plugins.kernels.quantized.weight import INT4, INT8, PackedWeight
from platform_plugins.quantization.formats.base import (
    CheckpointError,
    WeightFormat,
    expect,
)

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class IntegerFormat(WeightFormat):
    bits: int
    group_size: int
    """-1 is one group for each output channel."""
    symmetric: bool = False
    act_order: bool = False

    def dtype_of(self, name: str) -> torch.dtype | None:
        if name == "weight_shape":
            return torch.int64
        return torch.float32 if "scale" in name else torch.int32

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def num_groups(self, in_features: int) -> int:
        return 1 if self.group_size == -1 else math.ceil(in_features / self.group_size)

    def words(
        self, tensors: Mapping[str, torch.Tensor], name: str, *shape: float
    ) -> torch.Tensor:
        whole = tuple(map(math.ceil, shape))
        return expect(tensors, name, whole, (torch.int32,), self._settings)

    def scales(
        self, tensors: Mapping[str, torch.Tensor], name: str, *shape: int
    ) -> torch.Tensor:
        return expect(tensors, name, shape, _FLOATS, self._settings)

    @property
    def _settings(self) -> str:
        return f"a config with bits={self.bits} and group_size={self.group_size}"

    def unpack(self, words: torch.Tensor) -> torch.Tensor:
        """int32 [rows, n] to uint8 [rows, n * per_word], lowest bits first."""
        data = words.contiguous().view(torch.uint8)
        return (
            data
            if self.bits == 8
            else torch.stack((data & 15, data >> 4), -1).flatten(-2)
        )

    def column_order(
        self, tensors: Mapping[str, torch.Tensor], name: str, in_features: int
    ) -> torch.Tensor | None:
        """The order that brings each group's columns together, from a `g_idx`."""
        if not self.act_order:
            return None
        groups = expect(tensors, name, (in_features,), (torch.int32, torch.int64))
        low, high = (int(bound) for bound in groups.aminmax())
        if low < 0 or high >= self.num_groups(in_features):
            raise CheckpointError(
                f"{name} has the value {low if low < 0 else high}, but the groups are "
                f"0 to {self.num_groups(in_features) - 1}"
            )
        in_order, order = groups.sort(stable=True)
        if not self._is_in_order(in_order):
            raise CheckpointError(
                f"{name} gives groups of {torch.bincount(groups).unique().tolist()} "
                f"columns, but group_size is {self.group_size}"
            )
        return None if self._is_in_order(groups) else order.int()

    def check_extra(self, name: str, tensor: torch.Tensor) -> None:
        if name.endswith("g_idx") and not self._is_in_order(tensor):
            raise CheckpointError(
                f"{name} (values {int(tensor.min())} to {int(tensor.max())}) does not "
                f"count up in groups of {self.group_size}, but the config has no "
                "act-order. If it was quantized with act-order, set desc_act to true"
            )

    def _is_in_order(self, groups: torch.Tensor) -> bool:
        columns = torch.arange(len(groups), device=groups.device)
        size = len(groups) if self.group_size == -1 else self.group_size
        return bool((groups == columns // size).all())

    def packed(
        self,
        integers: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        order: torch.Tensor | None,
    ) -> PackedWeight:
        """integers: uint8 [out, in]. scales, zeros: [out, num_groups]."""
        in_features = integers.shape[1]
        if order is not None:
            integers = integers.index_select(1, order)
        if self.bits == 4:
            integers = integers[:, 0::2] | integers[:, 1::2] << 4
        if scales.shape[1] > 1 and in_features % self.group_size:
            # The last group is short. Smaller groups of one size say the same thing.
            size = math.gcd(in_features, self.group_size)
            starts = torch.arange(0, in_features, size, device=scales.device)
            scales = scales[:, starts // self.group_size]
            zeros = None if zeros is None else zeros[:, starts // self.group_size]
        return PackedWeight(
            INT4 if self.bits == 4 else INT8, integers, scales, zeros, order
        )
