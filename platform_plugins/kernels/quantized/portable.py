"""The GEMM of last resort: any encoding on any device, in plain torch."""

from typing import Any

import torch
import torch.nn.functional as F

from platform_plugins.kernels.quantized.dequantize import ENCODINGS, dequantize
from platform_plugins.kernels.quantized.gemm import QuantizedGemm
from platform_plugins.kernels.quantized.weight import PackedWeight

# Weights in a slice. A CPU wants it in cache, and an accelerator wants few launches.
_CPU_SLICE = 1 << 19
_ACCELERATOR_SLICE = 1 << 23


class PortableGemm(QuantizedGemm):
    """Dequantizes a slice of rows at a time and multiplies it in float32."""

    data: torch.Tensor
    scales: torch.Tensor | None
    zeros: torch.Tensor | None

    def __init__(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        super().__init__(weight, dtype)
        self._encoding = weight.encoding.name
        for name in ("data", "scales", "zeros"):
            self.register_buffer(name, getattr(weight, name), persistent=False)
        # Puts the type's tables on the device before a graph is captured.
        dequantize(weight.rows(slice(1)))

    @classmethod
    def objection(cls, weight: PackedWeight, dtype: torch.dtype) -> str | None:
        if weight.encoding not in ENCODINGS.values():
            return f"does not read {weight.encoding.name}"
        return None

    def forward(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        sums = _matmul(x, None, self._encoding, self.data, self.scales, self.zeros)
        if bias is not None:
            sums = sums + bias
        return sums.to(out_dtype or x.dtype)

    def forward_experts(
        self, x: torch.Tensor, expert_ids: torch.Tensor
    ) -> torch.Tensor:
        sums = _matmul(
            x, expert_ids, self._encoding, self.data, self.scales, self.zeros
        )
        return sums.to(x.dtype)

    def lookup(self, token_ids: torch.Tensor) -> torch.Tensor:
        rows = _lookup(token_ids, self._encoding, self.data, self.scales, self.zeros)
        return rows.to(self.dtype)


# Operators, so that torch.compile does not unroll hundreds of slices into its graph.
@torch.library.custom_op("platform_plugins::dequantize_matmul", mutates_args=())
def _matmul(
    x: torch.Tensor,
    expert_ids: torch.Tensor | None,
    encoding: str,
    data: torch.Tensor,
    scales: torch.Tensor | None,
    zeros: torch.Tensor | None,
) -> torch.Tensor:
    weight = PackedWeight(ENCODINGS[encoding], data, scales, zeros)
    if expert_ids is None:
        return _multiply(x.float(), weight)
    if x.device.type == "cpu":
        return _multiply_chosen_experts(x.float(), weight, expert_ids)
    return _multiply_experts_unread(x.float(), weight, expert_ids)


@_matmul.register_fake
def _(x: torch.Tensor, _ids: Any, _encoding: str, data: torch.Tensor, *_: Any) -> Any:
    return x.new_empty((x.shape[0], data.shape[-2]), dtype=torch.float32)


@torch.library.custom_op("platform_plugins::dequantize_rows", mutates_args=())
def _lookup(
    ids: torch.Tensor,
    encoding: str,
    data: torch.Tensor,
    scales: torch.Tensor | None,
    zeros: torch.Tensor | None,
) -> torch.Tensor:
    return dequantize(PackedWeight(ENCODINGS[encoding], data, scales, zeros).rows(ids))


@_lookup.register_fake
def _(
    ids: torch.Tensor, encoding: str, data: torch.Tensor, *_: torch.Tensor | None
) -> torch.Tensor:
    in_features = PackedWeight(ENCODINGS[encoding], data).in_features
    return data.new_empty((ids.shape[0], in_features), dtype=torch.float32)


def _multiply(x: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    size = _CPU_SLICE if x.device.type == "cpu" else _ACCELERATOR_SLICE
    step = max(16, size // weight.in_features)
    sums = x.new_empty(len(x), weight.out_features)
    for start in range(0, weight.out_features, step):
        rows = slice(start, start + step)
        sums[:, rows] = F.linear(x, dequantize(weight.rows(rows)))
    return sums


def _multiply_chosen_experts(
    x: torch.Tensor, weight: PackedWeight, expert_ids: torch.Tensor
) -> torch.Tensor:
    sums = x.new_zeros(len(x), weight.out_features)
    for expert in expert_ids[expert_ids >= 0].unique().tolist():
        chosen = expert_ids == expert
        sums[chosen] = _multiply(x[chosen], weight.expert(expert))
    return sums


def _multiply_experts_unread(
    x: torch.Tensor, weight: PackedWeight, expert_ids: torch.Tensor
) -> torch.Tensor:
    """Does the same work whatever the ids are, so that a graph can capture it."""
    sums = x.new_zeros(len(x), weight.out_features)
    if len(x) < len(weight.data):
        for row, index in enumerate(expert_ids.clamp(min=0).unsqueeze(1)):
            own = weight.expert(index).expert(0)  # a 0-d index is read on the host
            sums[row : row + 1] = _multiply(x[row : row + 1], own)
        return sums.masked_fill((expert_ids < 0).unsqueeze(1), 0)
    for expert in range(len(weight.data)):
        chosen = (expert_ids == expert).unsqueeze(1)
        sums = torch.where(chosen, _multiply(x, weight.expert(expert)), sums)
    return sums
