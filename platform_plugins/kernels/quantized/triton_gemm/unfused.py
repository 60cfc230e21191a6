"""Serves the rarer encodings: some rows are dequantized, multiplied, and dropped."""

from collections.abc import Iterator

import torch

from platform_plugins.kernels.quantized.dequantize import dequantize
from platform_plugins.kernels.quantized.triton_gemm import launch
from platform_plugins.kernels.quantized.triton_gemm.layout import PLAIN
from platform_plugins.kernels.quantized.weight import PackedWeight

# 32 MiB as float32, and a few times that while dequantizing.
TILE_WEIGHTS = 2**23


def multiply(
    x: torch.Tensor, weight: PackedWeight, out: torch.Tensor, bias: torch.Tensor | None
) -> None:
    for rows in _row_tiles(weight, 1):
        tile = dequantize(weight.rows(rows)).to(x.dtype).contiguous()
        part = None if bias is None else bias[rows]
        launch.multiply(x, tile[None], PLAIN, out[:, rows], part)


def multiply_experts(
    x: torch.Tensor, weight: PackedWeight, out: torch.Tensor, expert_ids: torch.Tensor
) -> None:
    count, chosen = len(weight.data), None
    if len(x) < count:
        # A copy of each row's own expert is less work than all the experts.
        count, chosen = len(x), expert_ids.long().clamp(0, count - 1)
        own = torch.arange(count, device=x.device)
        expert_ids = torch.where(expert_ids == chosen, own, -1)
    routes = launch.route(expert_ids, count)
    for rows in _row_tiles(weight, count):
        part = weight.rows(rows)
        part = part if chosen is None else part.expert(chosen)
        tile = dequantize(part).to(x.dtype).contiguous()
        launch.multiply(x, tile, PLAIN, out[:, rows], routes=routes)


def lookup(token_ids: torch.Tensor, weight: PackedWeight, out: torch.Tensor) -> None:
    step = max(1, TILE_WEIGHTS // weight.in_features)
    for ids, part in zip(token_ids.split(step), out.split(step), strict=True):
        part.copy_(dequantize(weight.rows(ids.long())))


def _row_tiles(weight: PackedWeight, num_matrices: int) -> Iterator[slice]:
    # Whole sixteens keep every tile aligned alike, and so on one compiled kernel.
    step = 16 * max(1, TILE_WEIGHTS // (16 * num_matrices * weight.in_features))
    return (slice(row, row + step) for row in range(0, weight.out_features, step))
