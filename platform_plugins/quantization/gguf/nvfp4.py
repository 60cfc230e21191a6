"""GGUF's NVFP4: four factors, then their four runs of sixteen 4-bit floats.

The whole tensor's scale is a tensor of its own, with one value for each expert.
"""

import torch

from platform_plugins.kernels.quantized.fields import bit_fields
from platform_plugins.kernels.quantized.weight import NVFP4, Encoding, PackedWeight

BLOCKS = Encoding("NVFP4", 64, 36)
_NO_FACTOR = 0x7F  # a float8's NaN, which this format defines as zero


def scale_name(weight: str) -> str:
    return weight.removesuffix("weight") + "scale"


def repack(rows: torch.Tensor, scale: torch.Tensor) -> PackedWeight:
    """Into the order that the kernels read, with the same values and size."""
    blocks = rows.unflatten(-1, (-1, BLOCKS.block_bytes))
    factors = (blocks[..., :4] & 0x7F).flatten(-2)[..., None]
    factors = factors.masked_fill(factors == _NO_FACTOR, 0)
    # A byte holds columns i and i + 8 here, and two neighbours there.
    codes = bit_fields(blocks[..., 4:], 4, 8).view(*rows.shape[:-1], -1, 16)
    pairs = codes[..., 0::2] | codes[..., 1::2] << 4
    scales = scale.float().to(rows.device).expand(*rows.shape[:-1], 1)
    return PackedWeight(NVFP4, torch.cat([factors, pairs], -1).flatten(-2), scales)
