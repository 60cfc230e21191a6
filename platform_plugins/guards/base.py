"""A guard is up to three parts, one for each of vLLM's processes.

Every hook does nothing unless a part overrides it. Declaring a guard imports no vLLM.
"""

from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from platform_plugins.guards.team import Team

T = TypeVar("T")
# The request id of an engine's word to its front ends, which keep it as `notice`.
NOTICE = "platform-plugins-notice"


@dataclass(frozen=True)
class Metric:
    name: str
    documentation: str
    causes: tuple[str, ...] = ()
    """The values of its own label, if it has one."""

    def key(self, cause: str | None) -> str:
        return f"{self.name}/{cause}"


CAUSES = ("nan", "inf", "all_masked", "flat", "parameters")
FAILED = Metric(
    "vllm:guard_failed_requests", "Requests that a guard ended with an error.", CAUSES
)
ENABLED = Metric(
    "vllm:guard_enabled",
    "1 for a guard that is at work or has nothing to do, and 0 for one that is off.",
)


@dataclass(frozen=True)
class Guard:
    name: str
    api: str | None = None
    """Each part is the path of its class."""
    scheduler: str | None = None
    worker: str | None = None
    needs: tuple[str, ...] = ()
    """Earlier guards, without which it is off."""
    metrics: tuple[Metric, ...] = ()


class Mail(dict[type, Any]):
    """Orders to the workers, or findings from them: one message of each type."""

    def put(self, message: object) -> None:
        self[type(message)] = message

    def read(self, kind: type[T]) -> T | None:
        return self.get(kind)


class Part:
    def __init__(self, team: "Team", owner: Any) -> None:
        self.team, self.config, self.options = team, team.config, team.options
        self.owner = owner
        """vLLM's input processor, scheduler or model runner."""


class ApiPart(Part):
    """Where requests come in: in the API server, or the `LLM` class."""

    def pending(self, params: Any) -> Future[Any] | None:
        """Work that `check_params` would wait for, which an event loop must await."""

    def check_params(self, params: Any) -> None:
        """Raises to refuse a request, before vLLM has read it."""

    def check_request(self, request: Any) -> None:
        """The same, once it has."""

    async def before_serving(self, engine: Any) -> None:
        """Raises to stop a server's start-up."""

    def check_health(self, engine: Any) -> None:
        """Raises to fail /health."""


class SchedulerPart(Part):
    """`owner.fail_request(request, cause, message)` ends a request with an error."""

    def runs_uncompiled(self) -> bool:
        """Whether the next step may. It then gets fewer tokens, to fit in memory."""
        return False

    def order(self, step: Any, orders: Mail) -> None:
        """Adds orders to a step that has just been scheduled."""

    def inspect(self, output: Any, orders: Mail) -> None:
        """Sees a step's output before vLLM, a grammar or a client does."""

    def stops(self, request: Any) -> bool:
        """After each new token. A part that says yes has set the request's status."""
        return False

    def finished(self, request: Any) -> None:
        """It has its last token, and still holds its blocks."""

    def wants_report(self) -> bool:
        """Asks for a step with no tokens. None follows until its findings are back."""
        return False

    def ask(self, orders: Mail) -> None:
        """Adds orders to such a step."""

    def take_report(self, orders: Mail, findings: Mail) -> None:
        """Receives what the worker's parts found in it."""


class WorkerPart(Part):
    """All ranks call each hook together."""

    obstacle: str | None = None
    """Set by `loading` or `loaded`, if the guard turns out to be off for this model."""

    def loading(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def loaded(self) -> None:
        """Nothing has been compiled yet."""

    def cache_allocated(self) -> None:
        """The KV cache exists, and no graph has been captured over it."""

    def before_step(self, step: Any) -> None:
        """Every step pays for this."""

    def obeying(self, step: Any, orders: Mail) -> AbstractContextManager[Any]:
        """Surrounds a step that has orders."""
        return nullcontext()

    def report(self, orders: Mail, findings: Mail) -> None:
        """Answers `SchedulerPart.ask`."""

    def adding_adapter(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def before_weights_change(self) -> None:
        """Before a reload, an update or a sleep."""

    def after_weights_change(self) -> None:
        """After a reload or an update. Raises to fail it."""

    def before_saving(self) -> None:
        """Raises to refuse."""
