"""A guard is a few parts, each of which lives in one of vLLM's processes.

Every hook does nothing unless a part overrides it. A hook refuses by raising a
`Refusal`, or one of vLLM's errors for clients. Anything else turns its guard off.

Declaring a guard imports no vLLM.
"""

from __future__ import annotations

from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from vllm import PoolingParams, SamplingParams
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from platform_plugins.guards.dispatcher import Dispatcher
    from platform_plugins.guards.shared.fault import Fault

T = TypeVar("T")


@dataclass(frozen=True)
class Metric:
    name: str
    documentation: str
    causes: tuple[str, ...] = ()
    """The values of its own label, if it has one."""
    is_gauge: bool = False
    """It is raised to 1 at most once in an engine's life."""

    @property
    def series(self) -> str:
        return self.name if self.is_gauge else f"{self.name}_total"

    def key(self, cause: str | None) -> str:
        return f"{self.name}/{cause}"


CAUSES = ("nan", "inf", "all_masked", "flat", "parameters")
FAILED = Metric(
    "vllm:guard_failed_requests",
    "Requests that a guard ended with an error.",
    (*CAUSES, "wrong_output", "engine"),
)
ENABLED = Metric(
    "vllm:guard_enabled",
    "1 for a guard that is at work or has nothing to do, and 0 for one that is off.",
)


@dataclass(frozen=True)
class Guard:
    name: str
    setup: str | None = None
    """Each part is the path of its class."""
    api: str | None = None
    scheduler: str | None = None
    worker: str | None = None
    needs: tuple[str, ...] = ()
    """Earlier guards, without which it is off."""
    optional_roles: tuple[str, ...] = ()
    """It stays on where the host has no place for these parts."""
    metrics: tuple[Metric, ...] = ()
    worker_methods: tuple[str, ...] = ()
    """Paths of functions that take a worker, for `collective_rpc` to call by name."""


class Messages(dict[type, Any]):
    """Orders to the workers, or findings from them: one message of each type."""

    def put(self, message: object) -> None:
        self[type(message)] = message

    def read(self, kind: type[T]) -> T | None:
        return self.get(kind)


class SetupPart:
    """In every process, before there is an engine, whether the guard is on or off."""

    def install(self) -> None:
        """As vLLM loads its plugins."""

    def check_config(self, config: VllmConfig) -> None:
        """Raises to refuse it."""

    def check_can_be_off(self, config: VllmConfig, why_off: str) -> None:
        """Raises if the model or the options need the guard."""


class Part:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self.config = dispatcher.config
        self.options = dispatcher.options

    def turn_off(self) -> None:
        """After a hook has failed: lets go of vLLM. No hook is called again."""


class ApiPart(Part):
    """Where requests come in: in the API server, or the `LLM` class."""

    def __init__(self, dispatcher: Dispatcher, input_processor: InputProcessor) -> None:
        super().__init__(dispatcher)
        self.input_processor = input_processor

    def pending_check(
        self, params: SamplingParams | PoolingParams
    ) -> Future[Any] | None:
        """Work that `check_params` would wait for, which an event loop must await."""

    def check_params(self, params: SamplingParams | PoolingParams) -> None:
        """Raises to refuse a request, before vLLM has read it."""

    def check_request(self, request: EngineCoreRequest) -> None:
        """The same, once it has."""

    async def before_serving(self, engine: AsyncLLM) -> None:
        """Raises to stop a server's start-up."""

    def check_health(self, engine: AsyncLLM) -> None:
        """Raises to fail /health."""


class SchedulerPart(Part):
    """Its scheduler also has the public methods of `GuardedScheduler`."""

    def __init__(self, dispatcher: Dispatcher, scheduler: Scheduler) -> None:
        super().__init__(dispatcher)
        self.scheduler = scheduler

    def before_serving(self, engine: EngineCore) -> None:
        """The engine can step, and has no client yet. Raises to stop its start-up."""

    def check_readiness(self, engine: EngineCore) -> None:
        """The same, once every part's `before_serving` has passed."""

    def before_worker_call(self, method: object) -> None:
        """Of `collective_rpc`."""

    def after_wake(self) -> None:
        """From a sleep, which may have discarded the weights."""

    def runs_uncompiled(self) -> bool:
        """Whether the next step may. It then gets fewer tokens, to fit in memory."""
        return False

    def add_orders(self, step: SchedulerOutput, orders: Messages) -> None:
        """To a step that has just been scheduled."""

    def inspect_output(self, output: ModelRunnerOutput, orders: Messages) -> None:
        """Before vLLM, a grammar or a client sees it."""

    def take_readings(self, flags: dict[str, int]) -> None:
        """The sentinel's, of the row that each request's next token comes from."""

    def request_added(self, request: Request) -> None:
        """It has not been scheduled yet."""

    def before_own_step(self) -> None:
        """Before a step is scheduled, while a guard has requests of its own."""

    def take_own_outputs(self, outputs: EngineCoreOutputs) -> None:
        """Of requests that a guard has added."""

    def take_over(self, request: Request, fault: Fault, orders: Messages) -> bool:
        """Whether it will answer or fail a request whose numbers the model spoilt."""
        return False

    def should_stop(self, request: Request) -> bool:
        """After each token under a grammar. A part that says yes has set its status."""
        return False

    def request_finished(self, request: Request) -> None:
        """It has its last token, and still holds its blocks."""

    def wants_report(self) -> bool:
        """Asks for a step with no tokens. None follows until its findings are back."""
        return False

    def add_report_orders(self, orders: Messages) -> None:
        """To such a step."""

    def take_report(self, orders: Messages, findings: Messages) -> None:
        """Receives what the worker's parts found in it."""


class WorkerPart(Part):
    """All ranks call each hook together."""

    obstacle: str | None = None
    """Set as the model loads, if the guard turns out to be off for it."""

    def __init__(self, dispatcher: Dispatcher, runner: GPUModelRunner) -> None:
        super().__init__(dispatcher)
        self.runner = runner

    @property
    def has_changed_model(self) -> bool:
        """Then its weights cannot be replaced or saved without this part."""
        return False

    @property
    def is_model_half_changed(self) -> bool:
        """Then a hook that fails stops the server."""
        return False

    def before_load(self) -> None:
        """The ranks are connected, and the device holds no weights yet."""

    def around_load(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def loaded(self) -> None:
        """Nothing has been compiled yet."""

    def cache_allocated(self) -> None:
        """The KV cache exists, and no graph has been captured over it."""

    def before_step(self, step: SchedulerOutput) -> None:
        """Every step pays for this."""

    def around_step(
        self, step: SchedulerOutput, orders: Messages
    ) -> AbstractContextManager[Any]:
        """Only a step that has orders."""
        return nullcontext()

    def add_findings(self, orders: Messages, findings: Messages) -> None:
        """Answers `SchedulerPart.add_report_orders`."""

    def around_add_lora(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def before_weights_change(self) -> None:
        """Before a reload, an update or a sleep."""

    def after_weights_change(self) -> None:
        """After a reload or an update. Raises to fail it."""

    def before_saving(self) -> None:
        """Raises to refuse."""
