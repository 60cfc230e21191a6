"""What the vendor documents for the two matmuls on Atlas A2."""

import torch

from platform_plugins.kernels.quantized.dequantize import ENCODINGS, FLOAT_TYPES
from platform_plugins.kernels.quantized.weight import INT4, INT8, PackedWeight

MAX_SIDE = 65535
MAX_EXPERTS = 1024
GROUP_MULTIPLE = 32

# The other GGUF types would grow if stored this way, or are not
# (integer + offset) * scale with a 16-bit offset and scale.
BITS = {INT4: 4, INT8: 8, ENCODINGS["Q4_0"]: 4, ENCODINGS["Q8_0"]: 8}


def objection(weight: PackedWeight, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.float16, torch.bfloat16):
        return "takes only float16 and bfloat16 activations"
    if weight.num_experts:
        if weight.num_experts > MAX_EXPERTS:
            return f"takes at most {MAX_EXPERTS} experts"
        if max(weight.in_features, weight.out_features) > MAX_SIDE:
            return f"takes no experts wider than {MAX_SIDE}"
    if weight.encoding in FLOAT_TYPES:
        return None
    if weight.encoding not in BITS:
        return f"does not read {weight.encoding.name}"
    if (size := weight.group_size) != weight.in_features:
        if size % GROUP_MULTIPLE or size > MAX_SIDE:
            return f"does not take groups of {size}"
        if weight.num_experts and BITS[weight.encoding] == 8:
            return "takes 8-bit experts only with one scale to a row"
    if weight.scales is not None and not _fits(weight.scales, dtype):
        return f"needs its scales in {dtype}, and these are out of that range"
    return None


def _fits(scales: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether narrowing only rounds them, with no overflow and little underflow."""
    if scales.dtype == dtype:
        return True
    exact = scales.float()
    error = (scales.to(dtype).float() - exact).abs().mean()
    return not error > torch.finfo(dtype).eps * exact.abs().mean()
