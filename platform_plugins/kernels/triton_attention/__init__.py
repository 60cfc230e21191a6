"""Causal paged attention in Triton, with scores, softmax and sums in fp32."""

from platform_plugins.kernels.triton_attention.launch import (
    DTYPES,
    FP8_DTYPES,
    MAX_HEAD_SIZE,
    paged_attention,
)

__all__ = ["DTYPES", "FP8_DTYPES", "MAX_HEAD_SIZE", "paged_attention"]
