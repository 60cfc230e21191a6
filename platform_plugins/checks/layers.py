"""What holding each layer to the reference has found. It travels as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

DECODED = 4
"""The recorded request's new tokens, for the kernels that only decoding uses."""
# vLLM means to differ a little from Transformers in some models. No error this small
# explains why a model cannot read.
_SERIOUS = 0.05


@dataclass(frozen=True)
class Comparison:
    """Errors are shares of the right result's size."""

    part: str
    """Its name in the served model, or a description."""
    kernel: str | None
    error: float
    tolerance: float

    @property
    def differs(self) -> bool:
        return not self.error <= self.tolerance

    @property
    def is_serious(self) -> bool:
        return self.differs and not self.error <= _SERIOUS

    def __str__(self) -> str:
        kernel = f", on {self.kernel}," if self.kernel else ""
        return (
            f"{self.part}{kernel} is {self.error:.1%} from Transformers in float32, "
            f"where rounding explains {self.tolerance:.1%}"
        )


@dataclass(frozen=True)
class LayerResult:
    layer: str
    """Its number, "embedding" or "head"."""
    worst: Comparison
    """The part at fault, or else the one that comes nearest to its tolerance."""

    def __str__(self) -> str:
        name = f"layer {self.layer}" if self.layer.isdigit() else f"the {self.layer}"
        return f"{name}: {self.worst}"


@dataclass
class LayerReport:
    layers: list[LayerResult] = field(default_factory=list)
    limitation: str | None = None
    """Why not everything was compared."""
    damaged_file: str | None = None
    """One whose hash is not the one that the Hub's cache records."""

    @property
    def first_wrong(self) -> LayerResult | None:
        return next((found for found in self.layers if found.worst.differs), None)

    @property
    def is_serious(self) -> bool:
        return any(found.worst.is_serious for found in self.layers)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> LayerReport:
        fields = json.loads(text)
        layers = [
            LayerResult(found["layer"], Comparison(**found["worst"]))
            for found in fields.pop("layers")
        ]
        return cls(layers, **fields)


def describe_damage(file: str) -> str:
    return (
        f"{file} is damaged: its SHA-256 is not the one that the Hub's cache records. "
        "Delete it, and download it again."
    )
