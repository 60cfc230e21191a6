"""Climbs from a table's entry to faster settings that are still right."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from triton.errors import TritonError

from platform_plugins.kernels import tuned
from platform_plugins.kernels.conformance.runner import Check, Status, run_check

# Less than this is noise.
MIN_GAIN = 1.03


@dataclass(frozen=True)
class Slot:
    name: str
    tiling: Any
    """The table's own."""
    fields: tuple[str, ...]
    timer: Callable[[], Callable[[], float]]
    """Builds the inputs, and returns what times them in microseconds."""
    checks: Sequence[Check]


@dataclass(frozen=True)
class Outcome:
    changes: tuned.Changes
    microseconds_before: float
    microseconds_after: float
    passed_over: list[str]
    """Settings that did not compile, or were fast but wrong."""


def search(family: str, slot: Slot) -> Outcome:
    time, passed_over = slot.timer(), []
    with tuned.trying(family, slot.name, {}):
        before = time()
    # Each is faster than the one before it.
    path: list[tuple[tuned.Changes, float]] = [({}, before)]
    for field in slot.fields:
        start = path[-1][0]
        for values in _directions(field, getattr(slot.tiling, field)):
            for value in values:
                changes = start | {field: value}
                try:
                    with tuned.trying(family, slot.name, changes):
                        elapsed = time()
                except (TritonError, RuntimeError) as error:
                    passed_over.append(f"{changes} raised {type(error).__name__}")
                    break
                if elapsed * MIN_GAIN > path[-1][1]:
                    break
                path.append((changes, elapsed))

    # Checking compiles many kernels, so only the best that passes pays for it.
    for changes, elapsed in reversed(path[1:]):
        with tuned.trying(family, slot.name, changes):
            results = map(run_check, slot.checks)
            failure = next((r for r in results if r.status is Status.FAILED), None)
        if failure is None:
            return Outcome(changes, before, elapsed, passed_over)
        passed_over.append(f"{changes} failed {failure.case}: {failure.reason}")
    return Outcome({}, before, before, passed_over)


def _directions(field: str, value: int) -> Iterator[Sequence[int]]:
    yield [choice for choice in tuned.CHOICES[field] if choice > value]
    yield [choice for choice in reversed(tuned.CHOICES[field]) if choice < value]
