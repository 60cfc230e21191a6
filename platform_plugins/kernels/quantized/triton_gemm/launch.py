"""The host's side of the kernels. It picks tiles and splits from shapes alone."""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from platform_plugins.hardware import Chip
from platform_plugins.kernels.chips import chip_of
from platform_plugins.kernels.quantized.triton_gemm import kernels, settings
from platform_plugins.kernels.quantized.triton_gemm.layout import Layout
from platform_plugins.kernels.quantized.triton_gemm.settings import Tiling
from platform_plugins.kernels.quantized.triton_gemm.tiles import Tile

_MAX_SPLITS = 16
_MIN_SPLIT_COLUMNS = 256
_ADD_WIDTH = 256
_LOOKUP_WIDTH = 1024


class Routes(NamedTuple):
    order: torch.Tensor
    """int32 [num_rows]: the rows, by expert"""
    starts: torch.Tensor
    """int32 [num_experts + 1]: where each expert's rows begin in `order`"""


def route(expert_ids: torch.Tensor, num_experts: int) -> Routes:
    order = expert_ids.new_empty(len(expert_ids), dtype=torch.int32)
    starts = order.new_empty(num_experts + 1)
    kernels.sort_rows[(num_experts,)](
        expert_ids.contiguous(), order, starts, len(order)
    )
    return Routes(order, starts)


def multiply(
    x: torch.Tensor,
    words: torch.Tensor,
    layout: Layout,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    routes: Routes | None = None,
) -> None:
    """Writes x [M, K] times the weight, plus bias, to out [M, N].

    words: [num_experts or 1, ...] in `layout`. Rows with no route are left alone.
    """
    (num_tokens, width), height = x.shape, out.shape[1]
    x = x if x.stride(1) == 1 else x.contiguous()
    bias = None if bias is None else bias.contiguous()
    chip = chip_of(x.device)
    tiling = _choose_tiling(chip, _cdiv(num_tokens, len(words)), x.dtype, layout)
    tile = _describe_tile(chip, tiling, layout, x.dtype, height, width)
    # Each expert can end in a tile that is not full.
    num_tiles = min(num_tokens, _cdiv(num_tokens, tiling.tokens) + len(words) - 1)
    programs = num_tiles * _cdiv(height, tiling.rows)
    splits = 1 if routes else _count_splits(tiling, chip, programs, width, tile.columns)
    target = out
    if splits > 1:
        target = out.new_empty(splits * num_tokens, height, dtype=torch.float32)
    kernels.multiply[(programs, splits)](
        x,
        words,
        bias if splits == 1 else None,
        target,
        *(routes or (None, None)),
        num_tokens,
        height,
        width,
        num_tiles,
        x.stride(0),
        target.stride(0),
        words.stride(0) if routes else 0,
        TILE=tile,
        EXPERTS=len(words) if routes else 0,
        BLOCK_M=tiling.tokens,
        SLICES=tiling.slices,
        STAGES=tiling.num_stages,
        MMA_SYNC=tiling.mma_sync,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        **settings.compiler_options(chip.family),
    )
    if splits > 1:
        kernels.add_splits[(_cdiv(height, _ADD_WIDTH), num_tokens)](
            target,
            bias,
            out,
            num_tokens,
            height,
            splits,
            out.stride(0),
            MAX_SPLITS=_MAX_SPLITS,
            BLOCK_N=_ADD_WIDTH,
        )


def lookup(
    token_ids: torch.Tensor,
    words: torch.Tensor,
    layout: Layout,
    out_features: int,
    out: torch.Tensor,
) -> None:
    num_tokens, width = out.shape
    tile = Tile(layout, 1, _LOOKUP_WIDTH, tl.float32)
    kernels.copy_rows[(num_tokens, _cdiv(width, _LOOKUP_WIDTH))](
        token_ids.contiguous(), words, out, out_features, width, tile
    )


def _choose_tiling(
    chip: Chip, num_tokens: int, dtype: torch.dtype, layout: Layout
) -> Tiling:
    is_fp32 = dtype == torch.float32
    if layout.low_bits:
        return settings.tiling_for(chip.family, num_tokens, is_fp32)
    # Plain floats take four times the shared memory that the tables allow for.
    tiling = settings.tiling_for(chip.family, min(max(num_tokens, 16), 64), is_fp32)
    return replace(tiling, num_stages=min(tiling.num_stages, 2))


def _describe_tile(
    chip: Chip,
    tiling: Tiling,
    layout: Layout,
    dtype: torch.dtype,
    height: int,
    width: int,
) -> Tile:
    columns = max(tiling.columns * tiling.slices, layout.min_columns)
    is_nvidia = chip.family.startswith("sm_")
    # Only groups of 64 or more keep their scale in a word of its own.
    in_one_group = layout.group_size >= max(64, columns // tiling.slices)
    return Tile(
        layout,
        tiling.rows,
        columns,
        _scaling_type(dtype, layout, is_nvidia),
        ragged=bool(height % tiling.rows or width % columns),
        ptx=is_nvidia and not triton.knobs.runtime.interpret,
        scaled_late=tiling.scale_late and in_one_group,
    )


def _count_splits(
    tiling: Tiling, chip: Chip, programs: int, width: int, columns: int
) -> int:
    to_fill = min(chip.num_cores // programs, width // _MIN_SPLIT_COLUMNS)
    to_overlap = min(
        tiling.programs_per_core * chip.num_cores // programs,
        width // tiling.split_columns,
    )
    splits = min(max(1, to_fill, to_overlap), _MAX_SPLITS)
    steps = _cdiv(width, columns)
    return _cdiv(steps, _cdiv(steps, splits))  # the fewest that finish as soon


def _scaling_type(dtype: torch.dtype, layout: Layout, is_nvidia: bool) -> tl.dtype:
    """The activations' type, where the chip computes in it and the integers fit it."""
    if layout.exponent_bits:  # their scales can lie below float16's range
        return tl.float32
    if dtype == torch.float16:
        return tl.float16
    fits = layout.low_bits < 8 and not layout.has_codebook
    if dtype == torch.bfloat16 and fits and is_nvidia:
        return tl.bfloat16
    return tl.float32


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)
