"""Checks a quantized GEMM on a real layer: a race shows only when the card is full."""

import torch

from platform_plugins.kernels.conformance.compare import compare
from platform_plugins.kernels.conformance.runner import Mismatch
from platform_plugins.kernels.quantized.gemm import QuantizedGemm
from platform_plugins.kernels.quantized.portable import PortableGemm
from platform_plugins.kernels.quantized.weight import PackedWeight

_BATCH_SIZES = (1, 4, 16, 32, 64, 128, 512)  # one for each tile that a kernel may pick
_MAX_ROWS = 32768  # bounds the memory that a vocabulary's head takes
_INPUT_SCALE = 1 / 16  # so that no sound layer overflows float16
# Rounding is `check_gemm`'s concern. Trained weights must never fail by it here.
_TOLERANCE = 0.05


def check_layer(
    gemm_class: type[QuantizedGemm], weight: PackedWeight, dtype: torch.dtype
) -> str | None:
    """Multiplies this dense weight on its device. Returns why that failed, if so."""
    weight = weight.rows(slice(_MAX_ROWS))
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(
        max(_BATCH_SIZES), weight.in_features, generator=generator, device="cpu"
    )
    x = (x * _INPUT_SCALE).to(weight.data.device, dtype)
    expected = PortableGemm(weight, dtype)(x).float()
    gemm = gemm_class(weight, dtype)
    for size in _BATCH_SIZES:
        try:
            compare(gemm(x[:size]).float(), expected[:size], _TOLERANCE)
        except Mismatch as why:
            shape = f"{weight.out_features} x {weight.in_features}"
            return f"{why}, for {size} tokens on a layer of {shape}"
    return None
