"""Unquantized matmuls on the CPU. Each sums in fp32 and rounds once.

Plain `F.linear` in 16 bits is tens of times slower on a CPU without instructions for
that type, and in float32 it repacks the weight on every call.
"""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F


class DenseGemm(ABC):
    """`x @ weight.T + bias` for a weight of shape [out_features, in_features]."""

    name: str

    @abstractmethod
    def __init__(self, weight: torch.Tensor) -> None: ...

    @staticmethod
    @abstractmethod
    def supports(weight: torch.Tensor) -> bool: ...

    @abstractmethod
    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor: ...


class OneDnnGemm(DenseGemm):
    name = "oneDNN"

    def __init__(self, weight: torch.Tensor) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)

    @staticmethod
    def supports(weight: torch.Tensor) -> bool:
        if not (torch.backends.mkldnn.is_available() and _has_avx2()):
            return False
        if weight.dtype == torch.bfloat16:
            return bool(torch.cpu._is_avx512_bf16_supported())
        return weight.dtype == torch.float32

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self._packed, bias, "none", [], "")


class FbgemmGemm(DenseGemm):
    """Keeps the weight in float16 and widens it in registers."""

    name = "FBGEMM"

    def __init__(self, weight: torch.Tensor) -> None:
        self._unscale = 1.0
        wide = weight.float()
        if weight.dtype == torch.bfloat16:
            # With its peak moved to the top of float16's range, a bfloat16 weight is
            # exact down to 2^-31 of that peak.
            exponent = math.frexp(wide.abs().max().item())[1]
            self._unscale = 2.0 ** max(exponent - 15, -100)
            wide = wide / self._unscale
        self._packed = torch.ops.quantized.linear_prepack_fp16(wide, None)

    @staticmethod
    def supports(weight: torch.Tensor) -> bool:
        return (
            weight.element_size() == 2
            and torch.backends.quantized.engine in ("x86", "fbgemm")
            and _has_avx2()
            # Packing would clamp an infinity, and so hide it from the sentinel.
            and all(math.isfinite(bound) for bound in torch.aminmax(weight))
        )

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        sums = torch.ops.quantized.linear_dynamic_fp16(x.float(), self._packed)
        if self._unscale != 1.0:
            sums *= self._unscale
        if bias is not None:
            sums += bias
        return sums.to(x.dtype)


class PortableGemm(DenseGemm):
    """Widens a slice of the weight at a time, so that the slice stays in cache."""

    name = "PyTorch"

    def __init__(self, weight: torch.Tensor) -> None:
        self._slices = weight.split(max(16, (1 << 19) // weight.shape[1]))

    @staticmethod
    def supports(weight: torch.Tensor) -> bool:
        return True

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        wide = x.float()
        sums = torch.cat(
            [F.linear(wide, part.float()) for part in self._slices], dim=-1
        )
        if bias is not None:
            sums += bias
        return sums.to(x.dtype)


DENSE_GEMMS: tuple[type[DenseGemm], ...] = (OneDnnGemm, FbgemmGemm, PortableGemm)


def choose_dense_gemm(weight: torch.Tensor) -> DenseGemm:
    return next(gemm for gemm in DENSE_GEMMS if gemm.supports(weight))(weight)


def _has_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
