"""MXFP4 in safetensors: 4-bit floats, with a power of two for each 32."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from platform_plugins.kernels.quantized.dequantize import ENCODINGS
from platform_plugins.kernels.quantized.fields import bit_fields
from platform_plugins.kernels.quantized.weight import PackedWeight
from platform_plugins.quantization.formats.base import expect
from platform_plugins.quantization.formats.small_floats import SmallFloatFormat

_BYTES = (torch.uint8, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class Mxfp4Format(SmallFloatFormat):
    """weight_packed: [out, in / 2]. weight_scale: [out, in / 32], as exponents."""

    encoding = ENCODINGS["MXFP4"]
    tensor_names = ("weight_packed", "weight_scale")

    def decode(
        self, tensors: Mapping[str, torch.Tensor], out_features: int, in_features: int
    ) -> PackedWeight:
        count = self.num_blocks(in_features)
        pairs = expect(tensors, "weight_packed", (out_features, count * 16), _BYTES[:1])
        exponents = expect(tensors, "weight_scale", (out_features, count), _BYTES)
        # A byte holds two neighbours here, and columns i and i + 16 in GGUF's blocks.
        low, high = bit_fields(pairs, 4).view(out_features, count, 2, 16).unbind(2)
        blocks = torch.cat(
            (exponents.view(torch.uint8)[..., None], low | high << 4), -1
        )
        return PackedWeight(self.encoding, blocks.flatten(1))
