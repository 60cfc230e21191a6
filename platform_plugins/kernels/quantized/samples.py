"""Random packed weights, for tests, selftest and benchmarks."""

import torch

from platform_plugins.kernels.quantized.dequantize import ENCODINGS, FLOAT_TYPES
from platform_plugins.kernels.quantized.weight import (
    FP8,
    INT4,
    INT8,
    NVFP4,
    PackedWeight,
)

_TYPICAL_WEIGHT = 0.04

# For each type: the size of a random weight when its block's scale is 1, and for each
# float16 in a block its position and its typical ratio to that scale. The ratios centre
# the weights on zero.
_HALVES: dict[str, tuple[float, dict[int, float]]] = {
    "Q4_0": (4.6, {0: 1}),
    "Q4_1": (4.6, {0: 1, 2: -7.5}),
    "Q5_0": (9.2, {0: 1}),
    "Q5_1": (9.2, {0: 1, 2: -15.5}),
    "Q8_0": (74, {0: 1}),
    "Q2_K": (14, {80: 1, 82: 1.5}),
    "Q3_K": (43, {108: 1}),
    "Q4_K": (260, {0: 1, 2: 7.5}),
    "Q5_K": (530, {0: 1, 2: 15.5}),
    "Q6_K": (1370, {208: 1}),
    "IQ1_S": (7.5, {0: 1}),
    "IQ2_XXS": (50, {0: 1}),
    "IQ2_XS": (50, {0: 1}),
    "IQ2_S": (50, {0: 1}),
    "IQ3_XXS": (150, {0: 1}),
    "IQ3_S": (140, {0: 1}),
    "IQ4_NL": (68, {0: 1}),
    "IQ4_XS": (1260, {0: 1}),
    "TQ1_0": (0.8, {52: 1}),
    "TQ2_0": (1.2, {64: 1}),
}


def random_weight(
    encoding_name: str,
    out_features: int,
    in_features: int,
    *,
    seed: int,
    group_size: int | None = None,
    symmetric: bool = False,
    num_experts: int | None = None,
    scale_dtype: torch.dtype = torch.float16,
) -> PackedWeight:
    """On the CPU. `group_size` (None is one group to a row) and `scale_dtype` apply
    to int4, int8 and fp8, and `symmetric` to the first two."""
    encoding = ENCODINGS[encoding_name]
    integers = encoding in (INT4, INT8)
    group_size = group_size or in_features
    unit = group_size if integers or encoding == FP8 else 1
    if in_features % encoding.block_weights or in_features % unit:
        raise ValueError(
            f"{in_features} columns would split a group of {encoding_name}"
        )
    rows = (out_features,) if num_experts is None else (num_experts, out_features)
    generator = torch.Generator().manual_seed(seed)

    def whole(low: int, high: int, *shape: int) -> torch.Tensor:
        size = (*rows, *shape)
        return torch.randint(low, high, size, generator=generator, dtype=torch.uint8)

    def around(value: float, count: int) -> torch.Tensor:
        spread = torch.rand(*rows, count, generator=generator, dtype=torch.float32)
        return (0.5 + spread) * value

    if encoding in FLOAT_TYPES:
        values = around(4 * _TYPICAL_WEIGHT, in_features) - 4 * _TYPICAL_WEIGHT
        return PackedWeight(
            encoding, values.to(FLOAT_TYPES[encoding]).view(torch.uint8)
        )

    num_blocks = in_features // encoding.block_weights
    blocks = whole(0, 256, num_blocks, encoding.block_bytes)
    if integers:
        levels, num_groups = 16 if encoding == INT4 else 256, in_features // group_size
        scales = around(3 * _TYPICAL_WEIGHT / levels, num_groups).to(scale_dtype)
        zeros = None if symmetric else whole(0, levels, num_groups)
        return PackedWeight(encoding, blocks.flatten(-2), scales, zeros)

    if encoding == FP8:
        # Every exponent occurs, and no NaN.
        codes = torch.where(blocks & 127 == 127, 0, blocks).flatten(-2)
        scales = around(_TYPICAL_WEIGHT / 100, in_features // group_size)
        return PackedWeight(encoding, codes, scales.to(scale_dtype))
    if encoding == NVFP4:
        # Every exponent occurs, but most are near the top, as a quantizer leaves them.
        blocks[..., 0] = whole(96, 127, num_blocks)
        blocks[..., ::3, 0] = whole(0, 127, num_blocks)[..., ::3]
        scales = around(_TYPICAL_WEIGHT / 300, 1)
        return PackedWeight(encoding, blocks.flatten(-2), scales)

    def halves(value: float) -> torch.Tensor:
        return around(value, num_blocks).half().unsqueeze(-1).view(torch.uint8)

    if encoding_name == "MXFP4":
        blocks[..., 0] = whole(119, 122, num_blocks)
    elif encoding_name == "IQ1_M":
        # Its scale is spread over the top four bits of the last four words.
        scale = halves(_TYPICAL_WEIGHT / 7.5)
        blocks[..., 49::2] &= 15
        blocks[..., 49::4] |= scale << 4
        blocks[..., 51::4] |= scale & 240
    else:
        size, ratios = _HALVES[encoding_name]
        for start, ratio in ratios.items():
            blocks[..., start : start + 2] = halves(ratio * _TYPICAL_WEIGHT / size)
    return PackedWeight(encoding, blocks.flatten(-2))
