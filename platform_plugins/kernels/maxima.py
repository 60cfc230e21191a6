"""The largest value of each row, with NaN above all others, on any device."""

import torch

# Elsewhere no vendor promises that a reduction shows NaN.
_REDUCTIONS_SHOW_NAN = ("cpu", "cuda")
_MASKED, _FINITE, _INF, _NAN = range(4)


def reductions_show_nan(tensor: torch.Tensor) -> bool:
    return tensor.device.type in _REDUCTIONS_SHOW_NAN


def worst_kinds(rows: torch.Tensor) -> torch.Tensor:
    """What each row's largest value is: 0 for -inf, then finite, +inf and NaN."""
    # These two are documented to tell the values apart. Only finite ones are reduced.
    kinds = rows.nan_to_num(_NAN, _INF, _MASKED).masked_fill_(rows.isfinite(), _FINITE)
    return kinds.amax(dim=-1)


def row_maxima(rows: torch.Tensor) -> torch.Tensor:
    if reductions_show_nan(rows):
        return rows.amax(dim=-1)
    worst, maxima = worst_kinds(rows), rows.nan_to_num().amax(dim=-1)
    for kind, value in ((_MASKED, -torch.inf), (_INF, torch.inf), (_NAN, torch.nan)):
        maxima.masked_fill_(worst == kind, value)
    return maxima
