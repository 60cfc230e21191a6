"""Moves a linear layer's multipliers into its weights or its quantization scales.

Kernels keep those in layouts of their own, so a fold is tried and then tested. Where it
fails, or would push weights into float16's subnormals, the multipliers stay.
"""

from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from platform_plugins.guards.headroom.rescaling import LinearRescaler
from platform_plugins.guards.shared.ranks import agree
from platform_plugins.guards.shared.sites import Plan
from platform_plugins.quantization.layers.linear import PackedLinearMethod

# About what rounding the weights to float16 cost in the first place.
_MAX_LOSS = 2.0**-12
_PIECE = 1 << 22
_WIDE_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def fold(rescaler: LinearRescaler, plan: Plan) -> None:
    factors = rescaler.unfolded(plan)
    layer = rescaler.role.layer.module
    # A LoRA wrapper has no method, and its adapter's share is not in the weights. Some
    # of vLLM's quantized kernels keep a second copy of the scales for large batches.
    method = getattr(layer, "quant_method", None)
    foldable = isinstance(method, UnquantizedLinearMethod | PackedLinearMethod)
    if set(factors) == {1.0} or not foldable or layer is not rescaler.role.layer.base:
        return
    rows = rescaler.by_row(factors)
    if _scale_packed_floats(layer, rows) or _try_tensors(layer, rows):
        rescaler.folded = [a * b for a, b in zip(rescaler.folded, factors, strict=True)]


def unfold(rescaler: LinearRescaler) -> None:
    if set(rescaler.folded) == {1.0}:
        return
    layer = rescaler.role.layer.module
    rows = 1 / rescaler.by_row(rescaler.folded)
    if not _scale_packed_floats(layer, rows):
        for tensor, factors in _targets(layer, rows):
            tensor.mul_(factors)
    rescaler.folded = [1.0] * len(rescaler.folded)


def _scale_packed_floats(layer: Any, rows: torch.Tensor) -> bool:
    """A platform that hides a layer's weight can offer `scale_rows` in its place."""
    return hasattr(layer, "scale_rows") and layer.scale_rows(rows)


def _try_tensors(layer: Any, rows: torch.Tensor) -> bool:
    if not (targets := _targets(layer, rows)):
        return False
    device = targets[0][0].device
    width = getattr(layer, "input_size_per_partition", layer.input_size)
    noise = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
    # Small, since these are the layers whose results overflow.
    probe = (noise / 64).to(device, torch.float16)
    expected = layer.quant_method.apply(layer, probe).float()

    # On the host: while serving, the KV cache has the device's spare memory.
    originals = [tensor.to("cpu", copy=True) for tensor, _ in targets]
    kept = False
    try:
        exact = all(_write(*target) for target in targets)
        # Scaled up as far as the weights went down, to keep the result normal.
        boost = min(1 / float(rows.min()), 64.0) if rows.max() <= 1 else 1.0
        found = layer.quant_method.apply(layer, probe * boost).float()
        error = (found / boost / rows.to(device) - expected).abs().mean(dim=0)
        right = (error <= 0.05 * expected.abs().mean(dim=0) + 1e-4).all()
        kept = agree(exact and bool(right))
    finally:
        if not kept:
            for (tensor, _), original in zip(targets, originals, strict=True):
                tensor.copy_(original)
    return kept


def _write(tensor: torch.Tensor, factors: torch.Tensor) -> bool:
    """Returns whether the products lost nothing that matters."""
    rows = max(1, _PIECE // tensor[0].numel())
    loss = size = torch.zeros((), dtype=torch.float32, device=tensor.device)
    pieces = zip(tensor.split(rows), factors.expand_as(tensor).split(rows), strict=True)
    for piece, factor in pieces:
        original = piece.to(torch.float32, copy=True)
        loss = loss + (piece.mul_(factor) / factor - original).abs().sum()
        size = size + original.abs().sum()
    return bool(loss <= _MAX_LOSS * size)


def _targets(layer: Any, rows: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The tensors that the output is proportional to, with `rows` shaped for each."""
    targets = []
    for name, tensor in [*layer.named_parameters(), *layer.named_buffers()]:
        if name.rpartition(".")[2] not in ("weight", "scales"):
            continue
        if not tensor.numel() or tensor.dtype not in _WIDE_FLOATS:
            continue
        shape, factors = [1] * tensor.ndim, rows
        if bool((rows == rows[0]).all()):
            factors = rows[:1]
        elif len(rows) in tensor.shape:
            shape[tensor.shape.index(len(rows))] = -1
        else:
            return []
        targets.append((tensor.data, factors.view(shape).to(tensor.device)))
    return targets
