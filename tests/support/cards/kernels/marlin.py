"""Marlin and Machete. Python never reads repacked weights, so those stay plain."""

import torch
from vllm.model_executor.layers.quantization.utils.marlin_utils import get_scale_perms
from vllm.platforms import current_platform
from vllm.scalar_type import ScalarType

from tests.support.cards.kernels import stands_in_for
from tests.support.cards.kernels.integers import (
    INTERLEAVED,
    dequantize,
    matmul,
    pack,
    unpack,
)


@stands_in_for("_C::gptq_marlin_repack")
def gptq_marlin_repack(b_q_weight, size_k, **_):
    return b_q_weight.T.reshape(size_k // 16, -1).clone()


@stands_in_for("_C::awq_marlin_repack")
def awq_marlin_repack(b_q_weight, size_k, num_bits, **_):
    integers = unpack(b_q_weight, num_bits, INTERLEAVED).T
    return pack(integers, num_bits).reshape(size_k // 16, -1)


@stands_in_for("_C::marlin_gemm")
def marlin_gemm(a, b_q_weight, b_scales, b_zeros_or_none, b_type_id, size_n, **options):
    kind, (grouped, single) = ScalarType.from_id(b_type_id), get_scale_perms()
    scales = _unpermuted(b_scales, grouped if len(b_scales) > 1 else single)
    zeros, bias = kind.bias, options["b_bias_or_none"]
    if b_zeros_or_none is not None and b_zeros_or_none.numel():
        zeros = _unpermuted(unpack(b_zeros_or_none, 4, INTERLEAVED), grouped).T
    integers = unpack(b_q_weight.view(size_n, -1), kind.size_bits)
    on_turing = current_platform.is_device_capability(75)
    return matmul(
        a,
        dequantize(integers, scales.T, zeros),
        None if bias is None else _unpermuted(bias, single),
        narrow_every=16 if on_turing else None,
    )


def _unpermuted(x, permutation):
    inverse = torch.tensor(permutation).argsort()
    return x.reshape(-1, len(inverse))[:, inverse].view(x.shape)


@stands_in_for("_C::machete_prepack_B")
def machete_prepack(B, **_):
    return B.clone()


@stands_in_for("_C::machete_mm")
def machete_mm(A, B, b_type, group_scales, group_zeros, **_):
    kind = ScalarType.from_id(b_type)
    weight = dequantize(unpack(B.T, kind.size_bits), group_scales.T, kind.bias)
    if group_zeros is not None:
        weight += group_zeros.T.repeat_interleave(A.shape[1] // len(group_zeros), 1)
    return matmul(A, weight)
