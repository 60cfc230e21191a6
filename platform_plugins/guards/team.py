"""The guards' parts in one process: which are on, and why any is off."""

from collections import Counter
from collections.abc import Collection, Mapping
from pkgutil import resolve_name
from typing import Any

from platform_plugins import reliance
from platform_plugins.guards import GUARDS
from platform_plugins.guards.base import Guard, Metric
from platform_plugins.guards.clock import Clock
from platform_plugins.options import Options, options_of

ROLES = ("api", "scheduler", "worker")


class Team:
    def __init__(
        self, role: str, config: Any, owner: Any, obstacles: Mapping[str, str] = {}
    ) -> None:
        self.config, self.options = config, options_of(config)
        self.clock = Clock(config)
        self.counts: Counter[str] = Counter()
        """Those that have not been sent on yet."""
        # Only a worker may import every role's modules, so it has the last word.
        self.off = why_off(self.options, obstacles, ROLES[: ROLES.index(role) + 1])
        self.parts: dict[str, Any] = {}
        for guard in GUARDS:
            if guard.name not in self.off and (path := getattr(guard, role)):
                self.parts[guard.name] = resolve_name(path)(self, owner)

    def count(self, metric: Metric, cause: str | None = None, amount: int = 1) -> None:
        self.counts[metric.key(cause)] += amount

    def count_for(
        self, request: Any, metric: Metric, cause: str | None = None, amount: int = 1
    ) -> None:
        """Alerts watch these counters, so only a client's request counts."""
        if not getattr(request, "is_guards_own", False):
            self.count(metric, cause, amount)

    def take_counts(self) -> Counter[str]:
        counts, self.counts = self.counts, Counter()
        return counts


def why_off(
    options: Options, obstacles: Mapping[str, str], roles: Collection[str] = ()
) -> dict[str, str]:
    off: dict[str, str] = {}
    for guard in GUARDS:
        if not options.runs(guard.name):
            off[guard.name] = "the options ask so"
        elif lacking := [name for name in guard.needs if name in off]:
            off[guard.name] = f"it needs the {lacking[0]}"
        elif why := obstacles.get(guard.name) or _why_unfit(guard, roles):
            off[guard.name] = why
    return off


def _why_unfit(guard: Guard, roles: Collection[str]) -> str | None:
    for role in roles:
        path = getattr(guard, role)
        if path and (why := reliance.why_unusable(f"{guard.name}/{role}", path)):
            return why
    return None


def describe(options: Options, off: Mapping[str, str]) -> str:
    on = "on" if options.enforcing else "observing"
    return ", ".join(
        f"{name} off ({off[name]})" if name in off else f"{name} {on}"
        for name in (guard.name for guard in GUARDS)
    )
