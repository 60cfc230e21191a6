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
_NUM_STATES = tl.constexpr(len(RowState))
SETTINGS = {"BLOCK": 8192, "num_warps": 8}


def scan_rows(
    logits: torch.Tensor, blank: bool, flat: bool, raw: torch.Tensor | None = None
) -> torch.Tensor:
    rows, width = logits.shape
    states = logits.new_empty(rows, dtype=torch.int32)
    strides = *logits.stride(), *(logits if raw is None else raw).stride()
    scan[(rows,)](
        logits, raw, states, *strides, width, int(blank), int(flat), **SETTINGS
    )
    return states


# Specializing on these would compile while serving.
@triton.jit(do_not_specialize=["blank", "flat"])
def scan(
    logits,
    raw,
    states,
    row_stride,
    stride,
    raw_row_stride,
    raw_stride,
    width,
    blank,
    flat,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * row_stride
    if raw is None:
        state = _state_of(row, stride, width, flat, BLOCK)
        tl.store(states + index, state)
    else:
        raw_row = raw + index * raw_row_stride
        from_model = _state_of(raw_row, raw_stride, width, flat, BLOCK)
        state = _state_of(row, stride, width, flat * 0, BLOCK)
        tl.store(states + index, from_model + state * _NUM_STATES)
    if (blank != 0) & (state != 0):
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            tl.store(row + columns * stride, 0.0, columns < width)


@triton.jit
def _state_of(row, stride, width, flat, BLOCK: tl.constexpr):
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
    return tl.where(tl.max((highs != highs).to(tl.int32)) != 0, _NAN, state)
