"""What a refused engine, and the front end that starts it again, tell each other."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from platform_plugins.guards.audit.examination import Evidence
from platform_plugins.guards.audit.remedies import Remedy

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The attribute of `device_config`, which every copy of a configuration shares.
_RESTART = "platform_plugins_restart"


@dataclass(frozen=True)
class RefusalDetails:
    """It travels as the details of a `StartupError`."""

    symptom: str
    evidence: Evidence | None = None
    remedies: tuple[Remedy, ...] = ()
    is_marginal: bool = False

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> RefusalDetails:
        evidence = None
        if found := fields["evidence"]:
            lengths, numbers = tuple(found["lengths"]), tuple(found["numbers"])
            evidence = Evidence(lengths, numbers, found["gap"])
        remedies = tuple(Remedy(**remedy) for remedy in fields["remedies"])
        return cls(fields["symptom"], evidence, remedies, fields["is_marginal"])


@dataclass(frozen=True)
class Restart:
    evidence: Evidence | None = None
    """The trials that the new engine must pass."""
    is_excused: bool = False
    """Its gap is the model's own, so the audit only observes."""

    def tell(self, config: VllmConfig) -> None:
        setattr(config.device_config, _RESTART, self)

    @classmethod
    def of(cls, config: VllmConfig) -> Restart:
        return getattr(config.device_config, _RESTART, cls())
