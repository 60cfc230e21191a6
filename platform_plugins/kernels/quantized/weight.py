"""The one description of a quantized weight: loaders produce it, kernels consume it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch


@dataclass(frozen=True)
class Encoding:
    """How a row stores each block of consecutive weights."""

    name: str
    block_weights: int
    block_bytes: int


# Unsigned integers, with scales and zero points in tensors of their own:
#     weight[n, k] = (integer[n, k] - zeros[n, g]) * scales[n, g], g = k // group_size
# INT4 keeps an even column in a byte's low half, and the next one in its high half.
INT4 = Encoding("int4", 2, 1)
INT8 = Encoding("int8", 1, 1)
# E4M3 floats: weight[n, k] = float8[n, k] * scales[n, g]
FP8 = Encoding("fp8", 1, 1)
# An E4M3 factor, then sixteen E2M1 floats ordered as INT4 is. A row has one scale.
# In both, whoever builds the weight moves a NaN into `scales`, where kernels see it.
NVFP4 = Encoding("nvfp4", 16, 9)
# Every other encoding is a GGUF type under GGUF's name ("Q4_0", "Q6_K", "IQ4_XS"). Its
# rows are the file's bytes, with the scales inside each block.

_PER_ROW = ("data", "scales", "zeros")


@dataclass(frozen=True)
class PackedWeight:
    """A matrix of shape [out_features, in_features], or one for each expert.

    Expert weights put a leading [num_experts] before each shape below.
    """

    encoding: Encoding
    data: torch.Tensor
    """uint8 [out_features, bytes in a row]"""
    scales: torch.Tensor | None = None
    """[out_features, num_groups], in the checkpoint's own floating-point type"""
    zeros: torch.Tensor | None = None
    """uint8 [out_features, num_groups]; None means 8 for INT4 and 128 for INT8"""
    input_order: torch.Tensor | None = None
    """int32 [in_features]: column k multiplies x[input_order[k]]. GPTQ's act-order
    has it, so that each group's columns can lie together."""

    @property
    def out_features(self) -> int:
        return self.data.shape[-2]

    @property
    def in_features(self) -> int:
        encoding = self.encoding
        return self.data.shape[-1] // encoding.block_bytes * encoding.block_weights

    @property
    def num_experts(self) -> int | None:
        return self.data.shape[0] if self.data.ndim == 3 else None

    @property
    def group_size(self) -> int:
        """How many consecutive weights of a row cannot be taken apart."""
        if self.scales is None:
            return self.encoding.block_weights
        return self.in_features // self.scales.shape[-1]

    @property
    def nbytes(self) -> int:
        tensors = (self.data, self.scales, self.zeros, self.input_order)
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def to(self, device: torch.device) -> Self:
        """A contiguous copy, which keeps no larger tensor or mapped file alive."""
        contiguous = torch.contiguous_format
        return self._map(
            lambda tensor: tensor.to(device, copy=True, memory_format=contiguous),
            (*_PER_ROW, "input_order"),
        )

    def expert(self, index: int | torch.Tensor) -> Self:
        return self._map(lambda tensor: tensor[index], (*_PER_ROW, "input_order"))

    def rows(self, index: slice | torch.Tensor) -> Self:
        return self._map(lambda tensor: tensor[..., index, :], _PER_ROW)

    def zero_rows(self, count: int) -> Self:
        """Rows of padding. In every encoding, zero bytes mean a scale of zero."""
        return self._map(lambda t: t.new_zeros(count, t.shape[-1]), _PER_ROW)

    def columns(self, start: int, stop: int) -> Self:
        """Stored columns. `input_order` still refers to the whole input."""
        per_channel = self.scales is not None and self.scales.shape[-1] == 1
        unit = self.encoding.block_weights if per_channel else self.group_size
        if start % unit or stop % unit:
            raise ValueError(f"columns {start} to {stop} would split a group of {unit}")
        weights, size = self.encoding.block_weights, self.encoding.block_bytes
        data = self.data[..., start // weights * size : stop // weights * size]
        part = replace(self, data=data)._map(
            lambda t: t[..., start:stop], ["input_order"]
        )
        if per_channel:
            return part
        return part._map(lambda t: t[..., start // unit : stop // unit], _PER_ROW[1:])

    def is_like(self, other: Self) -> bool:
        """Whether both store a row the same way."""
        return self._row_layout() == other._row_layout()

    def _row_layout(self) -> tuple[object, ...]:
        dtype = None if self.scales is None else self.scales.dtype
        optional = (self.zeros is None, self.input_order is None)
        return (self.encoding, self.in_features, self.group_size, dtype, optional)

    def _map(
        self, change: Callable[[torch.Tensor], torch.Tensor], names: Sequence[str]
    ) -> Self:
        tensors = {name: getattr(self, name) for name in names}
        changed: dict[str, Any] = {
            name: change(tensor)
            for name, tensor in tensors.items()
            if tensor is not None
        }
        return replace(self, **changed)


def join_rows(weights: Sequence[PackedWeight]) -> list[PackedWeight]:
    """Stacks neighbours that are alike. A fused layer can mix types and orders."""
    runs: list[list[PackedWeight]] = []
    for weight in weights:
        if runs and runs[-1][0].is_like(weight) and _same_order(runs[-1][0], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [_combine(run, lambda ts: torch.cat(ts, dim=-2), _PER_ROW) for run in runs]


def stack_experts(weights: Sequence[PackedWeight]) -> PackedWeight:
    if any(weight.input_order is not None for weight in weights):
        # An expert that calibration never reached keeps its columns in order.
        in_order = torch.arange(
            weights[0].in_features, device=weights[0].data.device
        ).int()
        weights = [
            replace(w, input_order=in_order) if w.input_order is None else w
            for w in weights
        ]
    if not all(weights[0].is_like(weight) for weight in weights):
        raise ValueError("the experts of one layer are not all quantized the same way")
    return _combine(weights, torch.stack, (*_PER_ROW, "input_order"))


def _same_order(a: PackedWeight, b: PackedWeight) -> bool:
    if a.input_order is None or b.input_order is None:
        return a.input_order is b.input_order
    return torch.equal(a.input_order, b.input_order)


def _combine(
    weights: Sequence[PackedWeight],
    join: Callable[[list[torch.Tensor]], torch.Tensor],
    names: Sequence[str],
) -> PackedWeight:
    present = [name for name in names if getattr(weights[0], name) is not None]
    joined = {name: join([getattr(w, name) for w in weights]) for name in present}
    return replace(weights[0], **joined)  # type: ignore[arg-type]
