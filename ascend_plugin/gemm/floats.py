"""A matrix that was never quantized: experts, or a GGUF file's F16 tensors."""

import torch
import torch.nn.functional as F

from ascend_plugin.gemm.grouped import multiply_experts
from platform_plugins.kernels.quantized.dequantize import FLOAT_TYPES
from platform_plugins.kernels.quantized.weight import PackedWeight

_FLOAT32_SLICE = 1 << 25  # weights that are widened at a time


class FloatMatrix(torch.nn.Module):
    """Kept in the activations' type, as vLLM keeps any unquantized weight."""

    values: torch.Tensor

    def __init__(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        super().__init__()
        stored = weight.data.contiguous().view(FLOAT_TYPES[weight.encoding])
        self.register_buffer("values", stored.to(dtype), persistent=False)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return F.linear(x, self.values, None if bias is None else bias.to(x.dtype))

    def multiply_in_float32(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.values.split(max(1, _FLOAT32_SLICE // x.shape[1]))
        return torch.cat([F.linear(x, part.float()) for part in parts], dim=1)

    def multiply_experts(
        self, x: torch.Tensor, expert_ids: torch.Tensor
    ) -> torch.Tensor:
        return multiply_experts(x, expert_ids, self.values.transpose(1, 2))

    def lookup(self, token_ids: torch.Tensor) -> torch.Tensor:
        return self.values.index_select(0, token_ids)
