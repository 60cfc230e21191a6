"""Sites: places where a power of two passes through a model unchanged."""

from collections.abc import Mapping
from dataclasses import dataclass

from platform_plugins.guards.shared.tracing import Call, Layer

STREAM, LOGITS = "stream", "logits"

Plan = Mapping[str, int]
"""For each site, how many times its values are halved."""


@dataclass(frozen=True)
class Value:
    """How a plan moves one of a layer's inputs or outputs."""

    site: str | None = None
    """The site that makes it smaller."""
    against: str | None = None
    """The site that makes it larger."""

    def shift(self, plan: Plan) -> int:
        return plan.get(self.site or "", 0) - plan.get(self.against or "", 0)


@dataclass
class Role:
    layer: Layer
    inputs: list[Value]
    outputs: list[Value]
    output_widths: list[int]
    joins: Value = Value(STREAM)
    """How the sum of a layer of experts must move."""

    @classmethod
    def unmoved(cls, call: Call) -> "Role":
        inputs, outputs = len(call.input_peaks), len(call.output_peaks)
        return cls(
            call.layer, [Value()] * inputs, [Value()] * outputs, call.output_widths
        )


Structure = Mapping[Layer, Role]


def widest(*plans: Plan) -> Plan:
    sites = {site for plan in plans for site in plan}
    return {site: max(plan.get(site, 0) for plan in plans) for site in sorted(sites)}
