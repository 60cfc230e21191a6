"""`row_scan.scan_rows` in one launch, where torch takes ten."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl

from platform_plugins.kernels.row_scan import RowState

_NAN = tl.constexpr(RowState.NAN.value)
_INF = tl.constexpr(RowState.INF.value)
_ALL_MASKED = tl.constexpr(RowState.ALL_MASKED.value)
_FLAT = tl.constexpr(RowState.FLAT.value)
SETTINGS = {"BLOCK": 8192, "num_warps": 8}


def scan_rows(logits: torch.Tensor, blank: bool, flat: bool) -> torch.Tensor:
    rows, width = logits.shape
    states = logits.new_empty(rows, dtype=torch.int32)
    scan[(rows,)](
        logits, states, *logits.stride(), width, int(blank), int(flat), **SETTINGS
    )
    return states


# Specializing on these would compile while serving.
@triton.jit(do_not_specialize=["blank", "flat"])
def scan(logits, states, row_stride, stride, width, blank, flat, BLOCK: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * row_stride
    highs = tl.full([BLOCK], float("-inf"), tl.float32)
    lows = tl.full([BLOCK], float("inf"), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        x = tl.load(row + columns * stride, inside, float("-inf")).to(tl.float32)
        # A NaN stays, since nothing compares above it. `tl.maximum` would drop it.
        highs = tl.where((x > highs) | (x != x), x, highs)
        lows = tl.where(inside & (x < lows), x, lows)
    peak = tl.max(highs)
    state = tl.where((flat != 0) & (peak == tl.min(lows)), _FLAT, 0)
    state = tl.where(peak == float("-inf"), _ALL_MASKED, state)
    state = tl.where(peak == float("inf"), _INF, state)
    state = tl.where(tl.max((highs != highs).to(tl.int32)) != 0, _NAN, state)
    tl.store(states + tl.program_id(0), state)
    if (blank != 0) & (state != 0):
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            tl.store(row + columns * stride, 0.0, columns < width)
