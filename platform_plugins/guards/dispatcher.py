"""Calls every hook of the guards' parts in one process, and knows which are off.

Our bugs cost a guard, and not the server: a hook that fails turns its guard off.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from platform_plugins import reliance
from platform_plugins.guards import GUARDS
from platform_plugins.guards.base import Guard, Metric, Part, SetupPart
from platform_plugins.guards.shared.clock import Clock
from platform_plugins.log import get_logger
from platform_plugins.options import Options, options_of
from platform_plugins.refusals import Refusal

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

logger = get_logger(__name__)

T = TypeVar("T")
ROLES = ("api", "scheduler", "worker")
_SETUP_FAILURES = "platform_plugins_setup_failures"


class _HookCaller:
    """A `hook` is a method of the parts' base class, such as `WorkerPart.loaded`."""

    def __init__(self) -> None:
        self.parts: dict[str, Any] = {}
        self.failures: dict[str, str] = {}
        """Why, for each guard that has failed. It runs on until `turn_off`."""
        self._overriding: dict[Callable[..., Any], list[str]] = {}

    def call(self, hook: Callable[..., T], *args: object) -> list[T | None]:
        """The result of each part that overrides it, or None for one that fails."""
        results = []
        for name in self._names_for(hook):
            results.append(self.call_part(name, hook, *args))
        return results

    def any_says_yes(self, hook: Callable[..., bool], *args: object) -> bool:
        """The parts after the first that does are not asked."""
        for name in self._names_for(hook):  # noqa: SIM110 (a generator costs more)
            if self.call_part(name, hook, *args):
                return True
        return False

    def _names_for(self, hook: Callable[..., Any]) -> list[str]:
        """Most parts leave most hooks empty, and some are called for every token."""
        if hook not in self._overriding:
            self._overriding[hook] = [
                name
                for name, part in self.parts.items()
                if getattr(type(part), hook.__name__) is not hook
            ]
        return self._overriding[hook]

    def call_part(self, name: str, hook: Callable[..., T], *args: object) -> T | None:
        if (part := self.parts.get(name)) is None:
            return None
        try:  # `_catching` would cost every step several microseconds more
            return getattr(part, hook.__name__)(*args)
        except Exception as error:
            if _is_deliberate(error):
                raise
            self._note_failure(name, hook.__name__, error)
            return None

    @contextmanager
    def _catching(self, name: str, hook: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if _is_deliberate(error):
                raise
            self._note_failure(name, hook, error)

    def _note_failure(self, name: str, hook: str, error: Exception) -> None:
        if name not in self.failures:
            self.failures[name] = f"its {hook} raised {type(error).__name__}"
            logger.error(
                "The %s guard failed in %s, and is turned off. That is a bug in "
                "vllm-platform-plugins.",
                *(name, hook),
                exc_info=error,
            )


class SetupDispatcher(_HookCaller):
    """Before there is an engine. A guard that fails here never starts."""

    def __init__(self) -> None:
        super().__init__()
        for guard in GUARDS:
            if guard.setup:
                with self._catching(guard.name, "__init__"):
                    self.parts[guard.name] = resolve_name(guard.setup)()

    def check_config(self, config: VllmConfig) -> None:
        self.call(SetupPart.check_config, config)
        # So that they reach the engine's processes, as the options do.
        setattr(config.device_config, _SETUP_FAILURES, dict(self.failures))

    def failures_for(self, config: VllmConfig) -> dict[str, str]:
        return self.failures | vars(config.device_config).get(_SETUP_FAILURES, {})


@cache
def setup_dispatcher() -> SetupDispatcher:
    return SetupDispatcher()


class Dispatcher(_HookCaller):
    """For the parts of one role."""

    def __init__(
        self,
        role: str,
        config: VllmConfig,
        owner: object,
        obstacles: Mapping[str, str] = {},
    ) -> None:
        """`owner` is vLLM's input processor, scheduler or model runner."""
        super().__init__()
        self.config = config
        self.options = options_of(config)
        self.clock = Clock(config)
        self.counts: Counter[str] = Counter()
        """Those that have not been sent on yet."""
        # Only a worker may import every role's modules, so it decides in the end.
        importable_roles = ROLES[: ROLES.index(role) + 1]
        obstacles = {**obstacles, **setup_dispatcher().failures_for(config)}
        self.off = why_off(self.options, obstacles, importable_roles)
        for guard in GUARDS:
            if guard.name not in self.off and (path := getattr(guard, role)):
                with self._catching(guard.name, "__init__"):
                    self.parts[guard.name] = resolve_name(path)(self, owner)

    async def call_async(self, hook: Callable[..., Any], *args: object) -> None:
        for name, part in list(self.parts.items()):
            with self._catching(name, hook.__name__):
                await getattr(part, hook.__name__)(*args)

    @contextmanager
    def enter(
        self, hook: Callable[..., AbstractContextManager[Any]], *args: object
    ) -> Iterator[None]:
        """An exception from the body is not a guard's, and passes."""
        with ExitStack() as stack:
            for name in list(self.parts):
                stack.enter_context(self._enter_part(name, hook.__name__, *args))
            yield

    def turn_off(self, reasons: Mapping[str, str]) -> None:
        """These guards, and those that need them."""
        if not reasons:
            return
        self.off = why_off(self.options, {**self.off, **reasons})
        for guard in reversed(GUARDS):  # a later one may still use an earlier
            if reasons.keys() & {guard.name, *guard.needs}:
                self.call_part(guard.name, Part.turn_off)
                self.parts.pop(guard.name, None)
                self.failures.pop(guard.name, None)

    @contextmanager
    def _enter_part(self, name: str, hook: str, *args: object) -> Iterator[None]:
        with ExitStack() as stack:
            with self._catching(name, hook):
                stack.enter_context(getattr(self.parts[name], hook)(*args))
            yield
            with self._catching(name, hook):
                stack.close()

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


def _is_deliberate(error: Exception) -> bool:
    from vllm.exceptions import GracefulHTTPError, VLLMClientError

    return isinstance(error, Refusal | VLLMClientError | GracefulHTTPError)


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
