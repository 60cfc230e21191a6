"""Compares one layer, and names the part of it that is at fault."""

from dataclasses import dataclass, replace

from platform_plugins.checks.layers import Comparison
from platform_plugins.reference import attention
from platform_plugins.reference.attention import Attended
from platform_plugins.reference.errors import Measured
from platform_plugins.reference.parts import Parts
from platform_plugins.reference.rounding import Jitter
from platform_plugins.reference.served import Call


@dataclass(frozen=True)
class LayerRun:
    """Transformers' layer on the served one's input."""

    output: Measured
    exact: list[Attended]
    jittered: list[Attended]


def judge(
    calls: list[Call], parts: Parts, run: LayerRun | None, jitter: Jitter
) -> Comparison | None:
    """A part that is far off counts only if the layer's output is wrong too, since
    vLLM may hold that part's result in another order or scale."""
    measured: list[Measured] = []
    attentions = [call for call in calls if call.first.kind == "attention"]
    for call in calls:
        measured += parts.compare(call)
        if run and len(run.exact) == len(attentions) and call.first.kind == "attention":
            index = [id(other) for other in attentions].index(id(call))
            both = run.exact[index], run.jittered[index]
            measured = _with_attention(measured, call, *both, jitter)
    is_output_wrong = run is not None and run.output.differs
    counted = [m for m in measured if m.is_same_quantity or is_output_wrong]
    counted += [run.output] if run else []
    if wrong := next((found for found in counted if found.differs), None):
        return wrong.comparison
    comparisons = (found.comparison for found in counted)
    return max(comparisons, key=lambda c: c.error / c.tolerance, default=None)


def _with_attention(
    before: list[Measured],
    call: Call,
    exact: Attended,
    jittered: Attended,
    jitter: Jitter,
) -> list[Measured]:
    found = attention.compare_output(call, exact, jittered)
    if found is None:
        return before
    near = [part for part in before if part.is_same_quantity]
    if not found.differs:
        return [*near, found]
    if not attention.is_right_for_its_input(call, exact, jitter):
        # Only a wrong kernel differs on its own input. It may not be the first fault.
        has_earlier_fault = any(part.differs for part in near)
        return [*(before if has_earlier_fault else near), found]
    part = f"the position encoding (RoPE) before {call.first.name}"
    comparison = replace(found.comparison, part=part, kernel=None)
    return [*before, replace(found, comparison=comparison)]
