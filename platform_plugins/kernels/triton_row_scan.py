"""`row_scan.scan_rows` in one launch, where torch takes ten."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl

from platform_plugins.kernels import row_scan
from platform_plugins.kernels.row_scan import RowState

_NAN = tl.constexpr(RowState.NAN.value)
_INF = tl.constexpr(RowState.INF.value)
_ALL_MASKED = tl.constexpr(RowState.ALL_MASKED.value)
_FLAT = tl.constexpr(RowState.FLAT.value)
_NUM_STATES = tl.constexpr(len(RowState))
_NUM_TOKENS = tl.constexpr(row_scan.NUM_TOKENS)
_LEAST_READING = tl.constexpr(row_scan.LEAST_READING)
_LOGPROB_STEPS = tl.constexpr(row_scan.LOGPROB_STEPS)
_ENTROPY_STEPS = tl.constexpr(row_scan.ENTROPY_STEPS)
SETTINGS = {"BLOCK": 8192, "num_warps": 16}


def scan_rows(
    logits: torch.Tensor,
    blank: bool,
    flat: bool,
    raw: torch.Tensor | None = None,
    read: bool = False,
) -> torch.Tensor:
    rows, width = logits.shape
    states = logits.new_empty(rows, dtype=torch.int32)
    strides = *logits.stride(), *(logits if raw is None else raw).stride()
    switches = int(blank), int(flat), int(read)
    scan[(rows,)](logits, raw, states, *strides, width, *switches, **SETTINGS)
    return states


# Specializing on these would compile while serving.
@triton.jit(do_not_specialize=["blank", "flat", "read"])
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
    read,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * row_stride
    if raw is None:
        state, reading = _scan_row(row, stride, width, flat, BLOCK)
        flag = state
    else:
        raw_row = raw + index * raw_row_stride
        from_model, reading = _scan_row(raw_row, raw_stride, width, flat, BLOCK)
        state, _ = _scan_row(row, stride, width, flat * 0, BLOCK)
        flag = from_model + state * _NUM_STATES
    tl.store(states + index, tl.where((flag == 0) & (read != 0), reading, flag))
    if (blank != 0) & (state != 0):
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            tl.store(row + columns * stride, 0.0, columns < width)


@triton.jit
def _scan_row(row, stride, width, flat, BLOCK: tl.constexpr):
    """Its state, and its reading if that is healthy."""
    highs = tl.full([BLOCK], float("-inf"), tl.float32)
    lows = tl.full([BLOCK], float("inf"), tl.float32)
    tokens = tl.zeros([BLOCK], tl.int32)
    # Each lane's sum of exp(x - high), and that of their square roots.
    totals = tl.zeros([BLOCK], tl.float32)
    roots = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        x = tl.load(row + columns * stride, inside, float("-inf")).to(tl.float32)
        is_higher = x > highs
        root = tl.where(x == float("-inf"), 0.0, tl.exp(tl.abs(x - highs) * -0.5))
        totals = tl.where(is_higher, totals * root * root + 1, totals + root * root)
        roots = tl.where(is_higher, roots * root + 1, roots + root)
        tokens = tl.where(is_higher, columns, tokens)
        # A NaN stays, since nothing compares above it. `tl.maximum` would drop it.
        highs = tl.where(is_higher | (x != x), x, highs)
        lows = tl.where(inside & (x < lows), x, lows)
    peak = tl.max(highs)
    state = tl.where((flat != 0) & (peak == tl.min(lows)), _FLAT, 0)
    state = tl.where(peak == float("-inf"), _ALL_MASKED, state)
    state = tl.where(peak == float("inf"), _INF, state)
    state = tl.where(tl.max((highs != highs).to(tl.int32)) != 0, _NAN, state)
    scales = tl.exp((highs - peak) * 0.5)
    surprisal = tl.log(tl.where(state == 0, tl.sum(totals * scales * scales), 1.0))
    entropy = tl.log(tl.where(state == 0, tl.sum(roots * scales), 1.0)) * 2 - surprisal
    reading = tl.min(tl.where(highs == peak, tokens, width)) % _NUM_TOKENS
    reading += (surprisal * _LOGPROB_STEPS + 0.5).to(tl.int32) * _NUM_TOKENS
    reading += (entropy * _ENTROPY_STEPS + 1.5).to(tl.int32) * _LEAST_READING
    return state, reading
