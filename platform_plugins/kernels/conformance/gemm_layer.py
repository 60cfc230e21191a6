"""Checks a quantized GEMM on a real layer: a race shows only when the card is full."""

from collections.abc import Sequence

import torch

from platform_plugins.kernels.conformance.compare import compare
from platform_plugins.kernels.conformance.runner import Mismatch
from platform_plugins.kernels.quantized.dequantize import dequantize, unpacks_on
from platform_plugins.kernels.quantized.gemm import QuantizedGemm
from platform_plugins.kernels.quantized.weight import PackedWeight

_BATCH_SIZES = (1, 4, 16, 32, 64, 128, 512)  # one for each tile that a kernel may pick
# A kernel picks its tile by the rows for each expert, so a layer may have thousands.
_MOST_EXPERT_ROWS = 1 << 14
_SLICE = 1 << 23  # weights in float32 at a time
_INPUT_SCALE = 1 / 16  # so that no sound layer overflows float16
# Rounding is `check_gemm`'s concern. Trained weights must never fail by it here.
_TOLERANCE = 0.05


def check_layer(
    gemm_class: type[QuantizedGemm], weight: PackedWeight, dtype: torch.dtype
) -> str | None:
    """Multiplies this weight on its device. Returns why that failed, if so."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(
        max(_BATCH_SIZES), weight.in_features, generator=generator, device="cpu"
    )
    x = (x * _INPUT_SCALE).to(weight.data.device, dtype)
    gemm = gemm_class(weight, dtype)
    if weight.num_experts:
        return _check_experts(gemm, weight, x)
    return _compare(weight, x, [gemm(x[:size]) for size in _BATCH_SIZES])


def _check_experts(
    gemm: QuantizedGemm, weight: PackedWeight, x: torch.Tensor
) -> str | None:
    """All experts multiply the same tokens, and the first, middle and last are read."""
    count = len(weight.data)
    outputs: dict[int, list[torch.Tensor]] = {0: [], count // 2: [], count - 1: []}
    for size in _BATCH_SIZES:
        if size > 1 and size * count > _MOST_EXPERT_ROWS:
            break
        expert_ids = torch.arange(count, dtype=torch.int32, device="cpu").repeat(size)
        rows = x[:size, None].expand(-1, count, -1).flatten(0, 1).contiguous()
        output = gemm.forward_experts(rows, expert_ids.to(x.device))
        for expert, kept in outputs.items():
            kept.append(output[expert::count].clone())
    for expert, kept in outputs.items():
        if why := _compare(weight.expert(expert), x[: len(kept[-1])], kept):
            return f"{why}, in expert {expert} of {count}"
    return None


def _compare(
    weight: PackedWeight, x: torch.Tensor, outputs: Sequence[torch.Tensor]
) -> str | None:
    """Each output is for the first rows of x."""
    step = max(1, _SLICE // weight.in_features)
    for start in range(0, weight.out_features, step):
        # The last slice is whole too: a few outputs may well sum to nearly nothing.
        rows = slice(max(0, min(start, weight.out_features - step)), start + step)
        exact = dequantize(weight.rows(rows).to(unpacks_on(x.device)))
        expected = (x.float() @ exact.to(x.device).T).to(x.dtype).float()
        for output in outputs:
            try:
                compare(output[:, rows].float(), expected[: len(output)], _TOLERANCE)
            except Mismatch as why:
                shape = f"{weight.out_features} x {weight.in_features}"
                return f"{why}, for {len(output)} tokens on a layer of {shape}"
    return None
