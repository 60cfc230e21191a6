"""Unquantized matmuls on the CPU. All sum in fp32 and round once.

Plain `F.linear` in 16 bits is tens of times slower on a CPU without instructions for
that type, and in float32 it repacks the weight on every call.
"""

import functools
import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F

from cpu_plugin.quantized.native import NativeGemm
from platform_plugins.kernels.quantized.dequantize import as_packed


class DenseGemm(ABC):
    """`x @ weight.T + bias` for a weight of shape [out_features, in_features]."""

    @abstractmethod
    def __init__(self, weight: torch.Tensor) -> None: ...

    @staticmethod
    @abstractmethod
    def supports(weight: torch.Tensor) -> bool: ...

    @abstractmethod
    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor: ...

    def scale_rows(self, factors: torch.Tensor) -> bool:
        """Multiplies the weight's rows by float32 factors, if it can do so exactly."""
        return False


class OneDnnGemm(DenseGemm):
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


class NativeDenseGemm(DenseGemm):
    """The kernel of packed weights, which widens these in registers too."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._gemm = NativeGemm(as_packed(weight), weight.dtype)

    @staticmethod
    def supports(weight: torch.Tensor) -> bool:
        return NativeGemm.objection(as_packed(weight[:1]), weight.dtype) is None

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if x.ndim == 2:
            return self._gemm.forward(x, bias)
        sums = self._gemm.forward(x.reshape(-1, x.shape[-1]), bias)
        return sums.view(*x.shape[:-1], self._gemm.out_features)

    def scale_rows(self, factors: torch.Tensor) -> bool:
        # A row's header is its float32 scale, so no weight can turn subnormal.
        scales = self._gemm.headers.view(torch.float32).view(-1)
        scales[: self._gemm.out_features] *= factors
        return True


class FbgemmGemm(DenseGemm):
    """Keeps the weight in float16 and widens it in registers."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._factors: torch.Tensor | None = None
        wide = weight.float()
        if weight.dtype == torch.bfloat16:
            # With its peak moved to the top of float16's range, a bfloat16 weight is
            # exact down to 2^-31 of that peak.
            exponent = math.frexp(wide.abs().max().item())[1]
            unscale = 2.0 ** max(exponent - 15, -100)
            self._factors = torch.tensor(unscale, dtype=torch.float32)
            wide = wide / unscale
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
        if self._factors is not None:
            sums *= self._factors
        if bias is not None:
            sums += bias
        return sums.to(x.dtype)

    def scale_rows(self, factors: torch.Tensor) -> bool:
        # On the fp32 sums, where no weight can turn subnormal.
        self._factors = factors if self._factors is None else self._factors * factors
        return True


class PortableGemm(DenseGemm):
    """Widens a slice of the weight at a time, so that the slice stays in cache."""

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


@functools.cache
def check_dense_gemm(gemm: type[DenseGemm], dtype: torch.dtype) -> str | None:
    """Why the kernel is wrong on this CPU, or None if it is right."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        torch.randn(rows, 1000, generator=generator, dtype=torch.float32).to(dtype)
        for rows in (3, 40)
    )
    if not gemm.supports(weight):  # it takes only whole blocks of columns
        x, weight = x[:, :992].contiguous(), weight[:, :992].contiguous()
    exact = x.double() @ weight.double().T
    error = (gemm(weight)(x, None) - exact).norm() / exact.norm()
    # One rounding gives about a fifth of eps.
    if error <= max(torch.finfo(dtype).eps / 3, 1e-5):
        return None
    return f"off from a float64 matmul by {error:.1e}"


def _has_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
