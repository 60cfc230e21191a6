"""Matmuls in Triton that dequantize in the tile and sum in fp32."""

from platform_plugins.kernels.quantized.triton_gemm.module import TritonGemm

__all__ = ["TritonGemm"]
