"""The QuantizedGemm for Ascend."""

import torch

from ascend_plugin.gemm import limits
from ascend_plugin.gemm.conversion import convert
from ascend_plugin.gemm.floats import FloatMatrix
from ascend_plugin.gemm.integers import IntegerMatrix
from platform_plugins.kernel_choice import log_choice
from platform_plugins.kernels.quantized.dequantize import FLOAT_TYPES
from platform_plugins.kernels.quantized.gemm import QuantizedGemm
from platform_plugins.kernels.quantized.weight import PackedWeight


class AscendGemm(QuantizedGemm):
    """Scales are rounded to the activations' type once, at load: a float16 scale
    moves by at most 1 part in 256 under bfloat16. See `conversion` for GGUF's types.
    """

    # CANN documents the weight-only matmul on Atlas A2 as not deterministic.
    repeats_exactly = False

    def __init__(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        super().__init__(weight, dtype)
        self.matrix: FloatMatrix | IntegerMatrix = (
            FloatMatrix(weight, dtype)
            if weight.encoding in FLOAT_TYPES
            else IntegerMatrix(weight, dtype)
        )

    @classmethod
    def objection(cls, weight: PackedWeight, dtype: torch.dtype) -> str | None:
        return limits.objection(weight, dtype)

    @classmethod
    def as_held(cls, weight: PackedWeight, dtype: torch.dtype) -> PackedWeight:
        return convert(weight, dtype)

    def forward(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        if not len(x):  # the operators refuse empty tensors
            return x.new_empty((0, self.out_features), dtype=out_dtype)
        if out_dtype in (None, x.dtype):
            return self.matrix.multiply(x, bias)
        log_choice(
            "packed weights with a float32 output",
            "a float32 matmul on unpacked slices",
            "the fused matmul has only a 16-bit output",
        )
        sums = self.matrix.multiply_in_float32(x.float())
        return (sums if bias is None else sums + bias).to(out_dtype)

    def forward_experts(
        self, x: torch.Tensor, expert_ids: torch.Tensor
    ) -> torch.Tensor:
        if not len(x):
            return x.new_empty((0, self.out_features))
        return self.matrix.multiply_experts(x, expert_ids)

    def lookup(self, token_ids: torch.Tensor) -> torch.Tensor:
        if not len(token_ids):
            return token_ids.new_empty((0, self.in_features), dtype=self.dtype)
        return self.matrix.lookup(token_ids).to(self.dtype)
