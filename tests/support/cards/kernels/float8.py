"""Rounding to float8, which vLLM does to weights as it loads them, and to queries."""

import torch

from tests.support.cards.kernels import stands_in_for


@stands_in_for("_C::static_scaled_fp8_quant")
def static_scaled(result, input, scale, **_):
    limit = torch.finfo(result.dtype).max
    scales = scale.reshape(-1, 1) if scale.numel() == len(input) else scale
    result[: len(input)] = (input.float() / scales).clamp(-limit, limit)


@stands_in_for("_C::dynamic_scaled_fp8_quant")
def one_scale(result, input, scale):
    scale.copy_(input.float().abs().max() / torch.finfo(result.dtype).max)
    static_scaled(result, input, scale)


@stands_in_for("_C::dynamic_per_token_scaled_fp8_quant")
def scale_for_each_row(result, input, scale, scale_ub):
    limit, peaks = torch.finfo(result.dtype).max, input.float().abs().amax(-1, True)
    if scale_ub is not None:
        peaks = peaks.clamp(max=scale_ub)
    scale[: len(input)] = (peaks / limit).clamp(min=1 / (limit * 512))
    static_scaled(result, input, scale[: len(input)])
