"""What recovery's two parts tell each other."""

from dataclasses import dataclass, field

from platform_plugins.guards.headroom.structure import Plan
from platform_plugins.guards.sentinel.fault import Diagnosis


@dataclass(frozen=True)
class Trace:
    request_ids: frozenset[str]


@dataclass(frozen=True)
class Diagnose:
    request_ids: tuple[str, ...]
    settle: bool
    """Make a widened model fast again."""
    narrow_to: Plan | None
    """Undo every widening but these."""


@dataclass
class Report:
    diagnoses: dict[str, Diagnosis] = field(default_factory=dict)
    outdates_cache: bool = False
    settling: bool = False
    """No step may run until another `settle` has finished the work."""
    uncompiled: bool = False
