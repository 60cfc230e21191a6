"""Checks a quantized GEMM on a real layer: a race shows only when the card is full."""

import torch

from platform_plugins.kernels.conformance.compare import compare
from platform_plugins.kernels.conformance.runner import Mismatch
from platform_plugins.kernels.quantized.dequantize import dequantize, unpacks_on
from platform_plugins.kernels.quantized.gemm import QuantizedGemm
from platform_plugins.kernels.quantized.weight import PackedWeight

_BATCH_SIZES = (1, 4, 16, 32, 64, 128, 512)  # one for each tile that a kernel may pick
_SLICE = 1 << 23  # weights in float32 at a time
_INPUT_SCALE = 1 / 16  # so that no sound layer overflows float16
# Rounding is `check_gemm`'s concern. Trained weights must never fail by it here.
_TOLERANCE = 0.05


def check_layer(
    gemm_class: type[QuantizedGemm], weight: PackedWeight, dtype: torch.dtype
) -> str | None:
    """Multiplies this dense weight on its device. Returns why that failed, if so."""
    device, generator = weight.data.device, torch.Generator().manual_seed(0)
    x = torch.randn(
        max(_BATCH_SIZES), weight.in_features, generator=generator, device="cpu"
    )
    x = (x * _INPUT_SCALE).to(device, dtype)
    gemm = gemm_class(weight, dtype)
    outputs = [gemm(x[:size]) for size in _BATCH_SIZES]
    step = max(1, _SLICE // weight.in_features)
    for start in range(0, weight.out_features, step):
        # The last slice is whole too: a few outputs may well sum to nearly nothing.
        rows = slice(max(0, min(start, weight.out_features - step)), start + step)
        exact = dequantize(weight.rows(rows).to(unpacks_on(device)))
        expected = (x.float() @ exact.to(device).T).to(dtype).float()
        for output in outputs:
            try:
                compare(output[:, rows].float(), expected[: len(output)], _TOLERANCE)
            except Mismatch as why:
                shape = f"{weight.out_features} x {weight.in_features}"
                return f"{why}, for {len(output)} tokens on a layer of {shape}"
    return None
