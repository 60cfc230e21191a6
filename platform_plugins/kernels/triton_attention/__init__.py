"""Causal paged attention in Triton, with scores, softmax and sums in fp32."""

from platform_plugins.kernels.triton_attention.launch import FP8_DTYPES, paged_attention

__all__ = ["FP8_DTYPES", "paged_attention"]
