"""The Triton kernels as a QuantizedGemm."""

import torch

from platform_plugins.kernels.quantized.dequantize import ENCODINGS, dequantize
from platform_plugins.kernels.quantized.gemm import QuantizedGemm
from platform_plugins.kernels.quantized.triton_gemm import ops
from platform_plugins.kernels.quantized.triton_gemm.repack import layout_of, repack
from platform_plugins.kernels.quantized.weight import PackedWeight

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# Offsets within a matrix are 32-bit, and count items of two bytes or more.
_MAX_MATRIX_BYTES = 4 * 2**30


class TritonGemm(QuantizedGemm):
    data: torch.Tensor
    scales: torch.Tensor | None
    zeros: torch.Tensor | None

    def __init__(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        super().__init__(weight, dtype)
        tensors = (weight.data, weight.scales, weight.zeros)
        if layout := layout_of(weight):
            self.form = ops.describe(layout)
            tensors = (repack(weight, layout), None, None)
        else:
            self.form = weight.encoding.name
            # Puts the type's tables on the device before a graph is captured.
            dequantize(weight.rows(slice(1)))
        for name, tensor in zip(("data", "scales", "zeros"), tensors, strict=True):
            self.register_buffer(name, tensor, persistent=False)

    @classmethod
    def objection(cls, weight: PackedWeight, dtype: torch.dtype) -> str | None:
        if dtype not in DTYPES:
            return f"does not take {dtype} activations"
        if weight.encoding.name not in ENCODINGS:
            return f"does not read {weight.encoding.name}"
        if weight.nbytes >= _MAX_MATRIX_BYTES * (weight.num_experts or 1):
            return "does not address a matrix of 4 GiB or more"
        return None

    def forward(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        return ops.gemm(x, *self._weight(), out_dtype or x.dtype, bias, None)

    def forward_experts(
        self, x: torch.Tensor, expert_ids: torch.Tensor
    ) -> torch.Tensor:
        return ops.gemm(x, *self._weight(), x.dtype, None, expert_ids)

    def lookup(self, token_ids: torch.Tensor) -> torch.Tensor:
        return ops.lookup(token_ids, *self._weight(), self.in_features, self.dtype)

    def _weight(self) -> tuple[object, ...]:
        return self.data, self.scales, self.zeros, self.form, self.out_features
