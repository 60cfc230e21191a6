"""W8A8's operators, as op-plugin documents them for Atlas A2."""

import torch

from tests.support.npu.operators import operator, require
from tests.support.npu.operators.layers import normalize
from tests.support.npu.operators.matmul import MAX_SIDE, require_unset

# A schema's `int` gets torch's own number for a type.
_DTYPES = {5: torch.float16, 15: torch.bfloat16}
_QINT8 = 12


@operator("npu_quantize")
def quantize(self, scales, zero_points, dtype, axis, div_mode):
    require(dtype == _QINT8, "only int8 is emulated")
    require(axis in (-1, self.ndim - 1), "only the last axis is emulated")
    require(len(scales) in (1, self.shape[-1]), "scales must fit that axis")
    codes = self.float() / scales if div_mode else self.float() * scales
    if zero_points is not None:
        require(zero_points.shape == scales.shape, "zero points must be like scales")
        codes = codes + zero_points
    return codes.round().clamp(-128, 127).to(torch.int8)


@operator("npu_add_rms_norm_quant")
def add_rms_norm_quant(
    x1, x2, gamma, scales1, zero_points1, beta, *, axis, epsilon, div_mode, **second
):
    require_unset(**second)
    total = x1.float() + x2.float()
    y = normalize(total, gamma, epsilon)[0] + (0 if beta is None else beta)
    codes = quantize(y, scales1, zero_points1, _QINT8, axis, div_mode)
    return codes, torch.zeros_like(codes), total.to(x1.dtype)


@operator("npu_quant_matmul")
def quant_matmul(x1, x2, scale, *, bias, output_dtype, **features):
    require_unset(**features)
    require(x1.dtype == x2.dtype == torch.int8, "only int8 is emulated")
    require(max(x2.shape) <= MAX_SIDE, f"K and N must be at most {MAX_SIDE}")
    sums = x1.double() @ x2.double()
    if bias is not None:
        require(bias.dtype == torch.int32, "only an int32 bias is emulated")
        sums += bias
    if scale.dtype == torch.int64:  # whose low half holds a float32
        scale = scale.to(torch.int32).view(torch.float32)
    return (sums * scale).to(_DTYPES[output_dtype])
