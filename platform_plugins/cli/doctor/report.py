"""What the doctor found, its verdict, and how it is shown."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

MAX_PROMPT_TOKENS = 2048
# On the doctor's text, small working models score in the tens.
_SUSPECT_PERPLEXITY = 300
# In nats a token. Rounding gives far less.
_SUSPECT_GAP = {"float32": 0.01, "float16": 0.05, "bfloat16": 0.25}


@dataclass(frozen=True)
class LayerPeak:
    layer: str
    peak: float
    """As it would be with no headroom."""
    where: str


@dataclass
class Report:
    model: str
    dtype: str
    limit: float = math.inf
    refusal: str | None = None
    """Why the model does not load, or does not answer."""
    layers: list[LayerPeak] = field(default_factory=list)
    headroom_factors: dict[str, int] = field(default_factory=dict)
    perplexity: float | None = None
    transformers_perplexity: float | None = None
    logprob_gap: float | None = None
    """The mean distance from Transformers in float32, for each token of the text."""
    notes: list[str] = field(default_factory=list)

    @property
    def worst(self) -> LayerPeak | None:
        """The first layer that overflows, or else the one that comes nearest."""
        over = (layer for layer in self.layers if not layer.peak <= self.limit)
        return next(over, max(self.layers, key=lambda x: x.peak, default=None))

    @property
    def problem(self) -> str | None:
        if self.refusal:
            return f"It cannot be served in {self.dtype}: {self.refusal.rstrip('.')}."
        if self.perplexity is None:
            return None
        if not math.isfinite(self.perplexity):
            return f"Its logits are not finite in {self.dtype}."
        if self.logprob_gap is not None and self.logprob_gap > _SUSPECT_GAP[self.dtype]:
            return (
                "Its output is finite but wrong: it is "
                f"{self.logprob_gap:.2f} nats a token from Transformers."
            )
        if self.perplexity > _SUSPECT_PERPLEXITY:
            cause = "damaged or misread" if self.logprob_gap is None else "damaged"
            return (
                f"Its output is finite but looks wrong: a perplexity of "
                f"{self.perplexity:,.0f} on plain English suggests {cause} weights."
            )
        return None

    @property
    def healthy(self) -> bool:
        return self.problem is None

    @property
    def verdict(self) -> str:
        if self.problem:
            return self.problem
        if (worst := self.worst) is None:
            return f"It answers sensibly in {self.dtype}; its peaks were not measured."
        peak = f"{worst.peak:,.0f} in {worst.where}"
        if worst.peak > self.limit:
            return f"It overflows {self.dtype}, with {peak}, and headroom cures that."
        if self.headroom_factors:
            return f"It nears the end of {self.dtype}, with {peak}, so headroom acts."
        return f"It fits {self.dtype} as it is: its largest value is {peak}."

    def as_json(self) -> dict[str, Any]:
        fields = {"verdict": self.verdict, "healthy": self.healthy, **asdict(self)}
        return dict(_strict(fields))

    def render(self) -> str:
        lines = [f"{self.model} in {self.dtype}", ""]
        if self.layers:
            width = max(len(layer.layer) for layer in self.layers) + 2
            lines.append(f"{'Layer':<{width}}{'Peak':>12}{'Of limit':>10}  Where")
            for layer in self.layers:
                share = f"{layer.peak / self.limit:.1%}"
                figures = f"{layer.peak:>12,.1f}{share:>10}"
                lines.append(f"{layer.layer:<{width}}{figures}  {layer.where}")
            lines.append("")
        for site, factor in self.headroom_factors.items():
            lines.append(f"Headroom divides {site} by {factor}.")
        if self.perplexity is not None:
            lines.append(f"Perplexity: {self.perplexity:,.2f}")
        if self.transformers_perplexity is not None:
            lines.append(
                f"Transformers in float32: {self.transformers_perplexity:,.2f}, "
                f"{self.logprob_gap:.4f} nats a token apart"
            )
        return "\n".join([*lines, *self.notes, "", self.verdict])


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become text."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return (
        str(value) if isinstance(value, float) and not math.isfinite(value) else value
    )
