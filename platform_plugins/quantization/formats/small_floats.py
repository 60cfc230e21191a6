"""What FP8, MXFP4 and NVFP4 share. Only weights are quantized on our kernels."""

from collections.abc import Mapping
from typing import ClassVar

import torch

from platform_plugins.kernels.quantized.weight import Encoding
from platform_plugins.quantization.formats.base import CheckpointError, WeightFormat

_INPUT_SCALES = ("input_scale", "input_global_scale", "activation_scale")


class SmallFloatFormat(WeightFormat):
    encoding: ClassVar[Encoding]
    extra_names = _INPUT_SCALES

    def dtype_of(self, name: str) -> torch.dtype | None:
        return torch.float32

    def num_blocks(self, in_features: int) -> int:
        size = self.encoding.block_weights
        if in_features % size:
            raise CheckpointError(
                f"it has {in_features} inputs, but {self.encoding.name} needs a "
                f"multiple of {size}"
            )
        return in_features // size


def one_for_each_row(
    tensors: Mapping[str, torch.Tensor], name: str, out_features: int
) -> torch.Tensor:
    """[out_features, 1], from a scale for the whole tensor or for each channel."""
    scale = tensors[name]
    fits = scale.numel() == 1 or scale.shape in ((out_features,), (out_features, 1))
    if not (fits and scale.is_floating_point()):
        raise CheckpointError(
            f"{name} is {scale.dtype} of shape {list(scale.shape)}, but must be one "
            f"float, or one for each of {out_features} outputs"
        )
    return scale.float().reshape(-1, 1).expand(out_features, 1)


def with_nans_of(float8: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The kernels read a float8 NaN as 480, so its row's scales must carry it."""
    has_nan = (float8.view(torch.uint8) & 127).amax(-1, keepdim=True) == 127
    return scales.masked_fill(has_nan, torch.nan)
