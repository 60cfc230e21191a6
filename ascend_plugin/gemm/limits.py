"""What the vendor documents for the two matmuls on Atlas A2."""

import torch

from platform_plugins.kernels.quantized.dequantize import FLOAT_TYPES
from platform_plugins.kernels.quantized.weight import INT4, INT8, PackedWeight

MAX_SIDE = 65535
MAX_EXPERTS = 1024
GROUP_MULTIPLE = 32

BITS = {INT4: 4, INT8: 8}


def is_read(weight: PackedWeight) -> bool:
    """Whether the matmuls take it as it is, with no conversion."""
    if weight.encoding in FLOAT_TYPES:
        return True
    size = weight.group_size
    fits = size == weight.in_features or (
        size % GROUP_MULTIPLE == 0 and size <= MAX_SIDE
    )
    return weight.encoding in BITS and fits


def objection(weight: PackedWeight, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.float16, torch.bfloat16):
        return "takes only float16 and bfloat16 activations"
    if weight.num_experts:
        if weight.num_experts > MAX_EXPERTS:
            return f"takes at most {MAX_EXPERTS} experts"
        # 8-bit experts read their input twice.
        if max(2 * weight.in_features, weight.out_features) > MAX_SIDE:
            return (
                f"takes no experts wider than {MAX_SIDE}, or with half as many inputs"
            )
    if not is_read(weight) and weight.in_features % GROUP_MULTIPLE:
        return f"does not take groups of {weight.group_size}"
    scales = weight.scales if weight.encoding in BITS else None
    if scales is not None and not _fits(scales, dtype):
        return f"needs its scales in {dtype}, and these are out of that range"
    return None


def _fits(scales: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether narrowing only rounds them, with no overflow and little underflow."""
    if scales.dtype == dtype:
        return True
    exact = scales.float()
    error = (scales.to(dtype).float() - exact).abs().mean()
    return not error > torch.finfo(dtype).eps * exact.abs().mean()
