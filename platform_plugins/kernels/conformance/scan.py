"""Checks that the device shows the guards every NaN and infinity."""

from functools import partial

import torch

from platform_plugins.kernels.conformance.compare import TOLERANCES
from platform_plugins.kernels.conformance.runner import (
    Check,
    Mismatch,
    Status,
    Verified,
    run_check,
)
from platform_plugins.kernels.maxima import row_maxima
from platform_plugins.kernels.row_scan import (
    ENTROPY_STEPS,
    LOGPROB_STEPS,
    Reading,
    RowScan,
    RowState,
    scan_rows,
    unpack_flag,
)

_WIDTHS = (7, 152_067)  # within one vector, and a vocabulary with a ragged end
_SLACK = 0.01  # in nats, past a reading's own rounding


def checks(device: torch.device, scan: RowScan = scan_rows) -> list[Check]:
    if device.type == "cuda":
        from platform_plugins.kernels import triton_row_scan

        scan = triton_row_scan.scan_rows
    return [
        Check("guards", "scan", f"rows of {width}", dtype, device, verify)
        for width in _WIDTHS
        for dtype in TOLERANCES
        for verify in [partial(_verify, scan, width, dtype, device)]
    ]


def check_scan(device: torch.device) -> str | None:
    """Returns why the guards would be blind on this device, if so."""
    for result in map(run_check, checks(device)):
        if result.status is not Status.PASSED:
            return f"{result.reason}, in {result.dtype} {result.case}"
    return None


def _verify(
    scan: RowScan, width: int, dtype: torch.dtype, device: torch.device
) -> Verified:
    largest, inf = torch.finfo(dtype).max, torch.inf
    cases = [
        (rest, value, place, state)
        for rest, value, state in (
            (1.0, torch.nan, RowState.NAN),
            (inf, torch.nan, RowState.NAN),
            (-inf, torch.nan, RowState.NAN),
            (1.0, inf, RowState.INF),
            (-inf, -inf, RowState.ALL_MASKED),
            (3.0, 3.0, RowState.FLAT),
            (0.0, 2.0**-14, RowState.HEALTHY),
            (-inf, -largest, RowState.HEALTHY),
            (1.0, largest, RowState.HEALTHY),
        )
        for place in (0, width // 2, width - 1)
    ]
    rows = torch.empty(len(cases), width, dtype=dtype, device="cpu")
    for row, (rest, value, place, _) in zip(rows, cases, strict=True):
        row.fill_(rest)[place] = value
    logits = rows.to(device, copy=True)
    maxima = row_maxima(logits).cpu()
    pairs = scan(logits.roll(1, 0).float(), False, True, logits).tolist()
    when_read = scan(logits.clone(), True, True, read=True).tolist()
    launch = partial(scan, logits, True, True)
    states, blanked = launch().tolist(), logits.cpu()
    for i, (rest, value, place, state) in enumerate(cases):
        where = f"{value} at column {place} of a row of {rest}"
        after = cases[i - 1][3] if cases[i - 1][3] is not RowState.FLAT else 0
        if unpack_flag(pairs[i]) != (state, after):
            raise Mismatch(f"misread {where}, or the row beside it")
        if states[i] != state or repr(float(maxima[i])) != repr(value):
            raise Mismatch(f"misread {where}")
        if min(when_read[i], 0) != state:
            raise Mismatch(f"misread {where}, while it took readings")
        if not (blanked[i] == (rows[i] if state is RowState.HEALTHY else 0)).all():
            raise Mismatch(f"did not leave finite logits for {where}")
    _verify_readings(scan, width, dtype, device)
    return Verified(0.0, launch)


def _verify_readings(
    scan: RowScan, width: int, dtype: torch.dtype, device: torch.device
) -> None:
    chance = torch.Generator().manual_seed(0)
    spreads = torch.tensor([[0.01], [1.0], [3.0], [1000.0]], device="cpu")
    noise = torch.randn(4, width, generator=chance, device="cpu")
    rows = (noise * spreads - 20).to(dtype)
    rows[2, : width // 2] = -torch.inf
    rows[:2, -1] = rows[:2].amax(dim=-1) + 1
    logits, expected = rows.to(device, copy=True), rows.double().log_softmax(-1)
    alone = scan(logits, True, True, read=True)
    beside = scan(logits.roll(1, 0).float(), True, True, logits, read=True)
    for flags in (alone, beside):
        for flag, logprobs in zip(flags.tolist(), expected, strict=True):
            token, logprob, entropy = Reading.of(flag)
            if token >= width or logprobs[token] != logprobs.max():
                raise Mismatch("misread a row's likeliest token")
            if abs(logprob - logprobs[token]) > 0.5 / LOGPROB_STEPS + _SLACK:
                raise Mismatch("misread the logprob of a row's likeliest token")
            right = 2 * (logprobs / 2).logsumexp(0)
            if abs(entropy - right) > 0.5 / ENTROPY_STEPS + _SLACK:
                raise Mismatch("misread a row's entropy")
