"""Calls every hook of the guards' parts in one process, and knows which are off."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from platform_plugins import reliance
from platform_plugins.guards import GUARDS
from platform_plugins.guards.base import Guard, Metric, SetupPart
from platform_plugins.guards.shared.clock import Clock
from platform_plugins.options import Options, options_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

T = TypeVar("T")
ROLES = ("api", "scheduler", "worker")


class Dispatcher:
    """A `hook` is a method of the role's base class, such as `WorkerPart.loaded`."""

    def __init__(
        self,
        role: str,
        config: VllmConfig,
        owner: object,
        obstacles: Mapping[str, str] = {},
    ) -> None:
        """`owner` is vLLM's input processor, scheduler or model runner."""
        self.config = config
        self.options = options_of(config)
        self.clock = Clock(config)
        self.counts: Counter[str] = Counter()
        """Those that have not been sent on yet."""
        # Only a worker may import every role's modules, so it decides in the end.
        importable_roles = ROLES[: ROLES.index(role) + 1]
        self.off = why_off(self.options, obstacles, importable_roles)
        self.parts: dict[str, Any] = {}
        for guard in GUARDS:
            if guard.name not in self.off and (path := getattr(guard, role)):
                self.parts[guard.name] = resolve_name(path)(self, owner)

    def call(self, hook: Callable[..., T], *args: object) -> list[T]:
        """Each part's result."""
        return [getattr(part, hook.__name__)(*args) for part in self.parts.values()]

    def any_says_yes(self, hook: Callable[..., bool], *args: object) -> bool:
        """The parts after the first that does are not asked."""
        return any(getattr(part, hook.__name__)(*args) for part in self.parts.values())

    async def call_async(self, hook: Callable[..., Any], *args: object) -> None:
        for part in self.parts.values():
            await getattr(part, hook.__name__)(*args)

    def enter(
        self, hook: Callable[..., AbstractContextManager[Any]], *args: object
    ) -> ExitStack:
        with ExitStack() as stack:
            for part in self.parts.values():
                stack.enter_context(getattr(part, hook.__name__)(*args))
            return stack.pop_all()

    def find(self, interface: Callable[..., T]) -> T | None:
        """The part that implements a class of `guards.shared`, if its guard is on."""
        for part in self.parts.values():
            if interface in type(part).__mro__:
                return part
        return None

    def count(self, metric: Metric, cause: str | None = None, amount: int = 1) -> None:
        self.counts[metric.key(cause)] += amount

    def count_for(
        self,
        request: Request,
        metric: Metric,
        cause: str | None = None,
        amount: int = 1,
    ) -> None:
        """Alerts watch these counters, so only a client's request counts."""
        if not getattr(request, "is_guards_own", False):
            self.count(metric, cause, amount)

    def take_counts(self) -> Counter[str]:
        counts, self.counts = self.counts, Counter()
        return counts


@cache
def setup_parts() -> dict[str, SetupPart]:
    return {guard.name: resolve_name(guard.setup)() for guard in GUARDS if guard.setup}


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
