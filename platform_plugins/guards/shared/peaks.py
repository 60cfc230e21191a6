"""A recorded forward pass as a list of peaks, in the order that they were computed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from platform_plugins.guards.shared.sites import LOGITS, Plan, Role, Structure, Value
from platform_plugins.guards.shared.tracing import TOO_LARGE, Call, Kind


@dataclass(frozen=True)
class Peak:
    layer: str
    kernel: str
    place: str
    """"input" or "output"."""
    value: float
    """The largest magnitude, as it would be with no headroom."""
    site: str | None
    """Where headroom would make it smaller."""

    def __str__(self) -> str:
        return f"the {self.place} of {self.layer}"


def head_peak(value: float) -> Peak:
    return Peak("the output head", "", "output", value, LOGITS)


def profile(
    calls: Sequence[Call], structure: Structure, plan: Plan, rows: slice = slice(None)
) -> tuple[list[Peak], torch.Tensor]:
    """The peaks, and each one's value for each token: [len(peaks), num_tokens]."""
    entries = list(_entries(calls, structure))
    if not entries:
        return [], torch.empty(0, 0)
    table = torch.stack([peaks[rows] for *_, peaks in entries]).cpu()
    table *= torch.tensor([[2.0 ** value.shift(plan)] for _, _, value, _ in entries])
    overflowed = table.isinf().any(dim=1)
    largest = torch.where(overflowed, torch.inf, table.amax(dim=1)).tolist()
    peaks = []
    for (call, place, value, _), peak in zip(entries, largest, strict=True):
        # NaN with no inf beside it is a fault, not an overflow. Experts hide their inf.
        fault = math.isnan(peak) and call.layer.kind is not Kind.EXPERTS
        site = None if fault else value.site
        peaks.append(Peak(call.layer.name, call.layer.kernel, place, peak, site))
    return peaks, table


def _entries(
    calls: Sequence[Call], structure: Structure
) -> Iterator[tuple[Call, str, Value, torch.Tensor]]:
    for call in calls:
        role = structure.get(call.layer) or Role.unmoved(call)
        for place, values, peaks in (
            ("input", role.inputs, call.input_peaks),
            ("output", role.outputs, call.output_peaks),
        ):
            for i, rows in enumerate(peaks):
                yield call, place, values[i] if i < len(values) else Value(), rows


def first_bad(peaks: Sequence[Peak]) -> Peak | None:
    return next((peak for peak in peaks if not peak.value < TOO_LARGE), None)


def collapse(calls: Sequence[Call], rows: slice) -> Peak | None:
    """From where on one of these tokens has had nothing but zeros, if it has."""
    calls = [call for call in calls if call.output_peaks]
    if not calls:
        return None
    zeros = (torch.stack([c.output_peaks[0][rows] for c in calls]) == 0).cpu()
    length, row = zeros.flip(0).cumprod(0).sum(0).max(0)
    if not length:
        return None
    call = calls[-int(length)]
    has_input = any(peaks[rows][int(row)] for peaks in call.input_peaks)
    place = "output" if has_input else "input"
    return Peak(call.layer.name, call.layer.kernel, place, 0.0, None)


def merge(stages: Sequence[Sequence[Sequence[Peak]]]) -> list[Peak]:
    """One list from those of each pipeline stage's tensor-parallel ranks."""

    def severity(peak: Peak) -> tuple[bool, bool, float]:
        return math.isinf(peak.value), math.isnan(peak.value), peak.value

    return [
        max(same, key=severity)
        for ranks in stages
        for same in zip(*ranks, strict=False)
    ]
