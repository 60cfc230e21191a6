"""The HIP matmuls for Radeons. Each sums in fp32."""

import torch

from tests.support.cards.kernels import stands_in_for
from tests.support.cards.kernels.integers import (
    INTERLEAVED,
    dequantize,
    matmul,
    pack,
    unpack,
)


@stands_in_for("_C::gptq_shuffle")
def gptq_shuffle(q_weight, bit):
    q_weight.copy_(pack(unpack(q_weight.T, bit), bit, INTERLEAVED).T)


@stands_in_for(
    "_rocm_C::wvSplitK", "(Tensor w, Tensor x, Tensor? bias, int n) -> Tensor"
)
def skinny(w, x, bias, **_):
    return matmul(x, w, bias)


@stands_in_for("_rocm_C::LLMM1", "(Tensor w, Tensor x, int rows) -> Tensor")
def single_token(w, x, **_):
    return matmul(x, w)


@stands_in_for(
    "_rocm_C::wvSplitK_int4_g",
    "(Tensor w, Tensor x, Tensor scales, Tensor? zeros, Tensor? bias, int n, int group)"
    " -> Tensor",
)
def skinny_int4(w, x, scales, zeros, bias, **_):
    integers = unpack(w.view(torch.int32), 4, INTERLEAVED)
    zeros = 8 if zeros is None else unpack(zeros.T, 4).T
    return matmul(x, dequantize(integers, scales, zeros), bias)


@stands_in_for(
    "_rocm_C::gptq_gemm_rdna3",
    "(Tensor x, Tensor w, Tensor zeros, Tensor scales, bool v2) -> Tensor",
)
def gptq_gemm_rdna3(x, w, zeros, scales, v2):
    zeros = unpack(zeros, 4).T + (not v2)
    return matmul(x, dequantize(unpack(w.T, 4, INTERLEAVED), scales.T, zeros))


@stands_in_for("_rocm_C::moe_gptq_gemm_rdna3", "() -> ()")
def experts_rdna3():
    """vLLM offers its experts only if the operator exists."""
    raise NotImplementedError
