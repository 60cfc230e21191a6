"""What the doctor found, its verdict, and how it is shown."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from platform_plugins.checks.layers import LayerResult


@dataclass(frozen=True)
class LayerPeak:
    layer: str
    peak: float
    """As it would be with no headroom."""
    where: str


@dataclass(frozen=True)
class Finding:
    name: str
    result: str
    """right, wrong, unsure or skipped."""
    detail: str
    cause: str = ""
    """The likely one, and what to try."""


@dataclass
class Report:
    model: str
    dtype: str | None = None
    limit: float = math.inf
    refusal: str | None = None
    """Why the server does not start."""
    checks: list[Finding] = field(default_factory=list)
    answer: str | None = None
    gaps: list[tuple[int, float, float]] = field(default_factory=list)
    """A length, and the gaps of decoding and of a cached prefix."""
    gap_limit: float | None = None
    """The largest that rounding explains."""
    copying: list[tuple[int, float, float, float]] = field(default_factory=list)
    """A length, and the losses on new words, on a near copy and on a far one."""
    layers: list[LayerPeak] = field(default_factory=list)
    headroom_factors: dict[str, int] = field(default_factory=dict)
    perplexity: float | None = None
    reference: list[LayerResult] = field(default_factory=list)
    """Each layer against Transformers'."""
    interruption: str | None = None
    """Why the checks did not all run."""
    notes: list[str] = field(default_factory=list)

    @property
    def worst(self) -> LayerPeak | None:
        """The first layer that overflows, or else the one that comes nearest."""
        over = (layer for layer in self.layers if not layer.peak <= self.limit)
        return next(over, max(self.layers, key=lambda x: x.peak, default=None))

    @property
    def problem(self) -> str | None:
        if self.refusal:
            return f"It cannot be served: {self.refusal.rstrip('.')}."
        return self._first("wrong")

    @property
    def doubt(self) -> str | None:
        return self.interruption or self._first("unsure")

    @property
    def status(self) -> int:
        """With a model's layers measured, a doubt alone does not fail it."""
        if self.problem:
            return 1
        return 2 if self.interruption or (self.doubt and self.dtype is None) else 0

    @property
    def verdict(self) -> str:
        if self.problem:
            return self.problem
        doubt = self.doubt and f"The doctor could not tell. {self.doubt}"
        if (worst := self.worst) is None or self.interruption:
            return doubt or "It is healthy: no check found a fault."
        peak = f"{worst.peak:,.0f} in {worst.where}"
        if not worst.peak <= self.limit:
            cure = ", and headroom cures that" * bool(self.headroom_factors)
            fit = f"It overflows {self.dtype}, with {peak}{cure}."
        elif self.headroom_factors:
            fit = f"It nears the end of {self.dtype}, with {peak}, so headroom acts."
        else:
            fit = f"It fits {self.dtype} as it is: its largest value is {peak}."
        return f"{fit} One doubt remains. {self.doubt}" if self.doubt else fit

    def _first(self, result: str) -> str | None:
        found = [finding for finding in self.checks if finding.result == result]
        found.sort(key=lambda finding: finding.name == "a chat ends")  # a mere effect
        return f"{found[0].detail} {found[0].cause}".strip() if found else None

    def as_json(self) -> dict[str, Any]:
        fields = {"verdict": self.verdict, "healthy": not self.status, **asdict(self)}
        return dict(_strict(fields))

    def render(self) -> str:
        lines = [f"{self.model} in {self.dtype}" if self.dtype else self.model, ""]
        if self.layers:
            width = max(len(layer.layer) for layer in self.layers) + 2
            lines.append(f"{'Layer':<{width}}{'Peak':>12}{'Of limit':>10}  Where")
            for layer in self.layers:
                share = f"{layer.peak / self.limit:.1%}"
                figures = f"{layer.peak:>12,.1f}{share:>10}"
                lines.append(f"{layer.layer:<{width}}{figures}  {layer.where}")
            lines.append("")
        if self.reference:
            lines.append(f"{'Layer':<12}{'Error':>8}{'Allowed':>10}  Where")
            for found in self.reference:
                figures = f"{found.worst.error:>8.2%}{found.worst.tolerance:>10.2%}"
                lines.append(f"{found.layer:<12}{figures}  {found.worst.part}")
            lines.append("")
        for site, factor in self.headroom_factors.items():
            lines.append(f"Headroom divides {site} by {factor}.")
        lines += [f"{x.result:<9}{x.name:<26}{x.detail}" for x in self.checks]
        if self.answer is not None:
            lines += ["", f"Its answer: {self.answer!r}"]
        # A server's words must not steer the terminal.
        lines += [*self.notes, "", self.verdict]
        return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become text."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return (
        str(value) if isinstance(value, float) and not math.isfinite(value) else value
    )
