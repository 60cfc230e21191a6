"""Packed weights on the vendor's weight-only and grouped matmuls. Needs no vLLM."""

from ascend_plugin.gemm.module import AscendGemm

__all__ = ["AscendGemm"]
