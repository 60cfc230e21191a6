"""GGUF's blocks as a `WeightFormat`. The kernels read the file's bytes as they are."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from gguf import GGMLQuantizationType

from platform_plugins.kernels.quantized.dequantize import ENCODINGS
from platform_plugins.kernels.quantized.weight import PackedWeight
from platform_plugins.quantization.formats.base import CheckpointError, WeightFormat
from platform_plugins.quantization.gguf import nvfp4


def packed(
    kind: GGMLQuantizationType, rows: torch.Tensor, factor: torch.Tensor
) -> PackedWeight:
    if kind.name == nvfp4.BLOCKS.name:
        return nvfp4.repack(rows, factor)
    return PackedWeight(ENCODINGS[kind.name], rows)


class GgufFormat(WeightFormat):
    """`qweight` is uint8 [out_features, bytes in a row]. `qweight_type` is a scalar
    with the number of its GGUF type, and `qweight_factor` one with NVFP4's scale."""

    tensor_names = ("qweight", "qweight_type", "qweight_factor")

    def dtype_of(self, name: str) -> torch.dtype | None:
        return {"qweight": torch.uint8, "qweight_type": torch.int64}.get(
            name, torch.float32
        )

    def decode(
        self, tensors: Mapping[str, torch.Tensor], out_features: int, in_features: int
    ) -> PackedWeight:
        kind = GGMLQuantizationType(int(tensors["qweight_type"]))
        weight = packed(kind, tensors["qweight"], tensors["qweight_factor"])
        found = [weight.out_features, weight.in_features]
        if found != [out_features, in_features]:
            raise CheckpointError(
                f"its {kind.name} weight has shape {found}, but the model needs "
                f"{[out_features, in_features]}"
            )
        return weight


class TiledHeadsFormat(GgufFormat):
    """Qwen3.5's `out_proj`, whose columns follow llama.cpp's order of value heads.

    That order deals the heads out to the key heads in turn, and vLLM keeps those of
    one key head together.
    """

    def __init__(self, key_heads: int, head_size: int) -> None:
        self._key_heads = key_heads
        self._head_size = head_size

    def decode(
        self, tensors: Mapping[str, torch.Tensor], out_features: int, in_features: int
    ) -> PackedWeight:
        weight = super().decode(tensors, out_features, in_features)
        repeats = in_features // (self._key_heads * self._head_size)
        if repeats == 1:
            return weight
        if self._head_size % weight.encoding.block_weights == 0:
            tiled = weight.data.unflatten(1, (repeats, self._key_heads, -1))
            return replace(weight, data=tiled.transpose(1, 2).flatten(1))
        # A K type's block holds two heads of 128, so the input has to move instead.
        inputs = torch.arange(in_features, dtype=torch.int32, device=weight.data.device)
        grouped = inputs.view(self._key_heads, repeats, -1)
        return replace(weight, input_order=grouped.transpose(0, 1).flatten())
