"""The places where we wrap a vLLM function to put the guards in.

The public hook for each would harm a working setup. Delete a patch when vLLM
lets a plugin add to the class that it chose, rather than choose in its place.
"""

import functools
from typing import TYPE_CHECKING, Any

from vllm.config import SchedulerConfig
from vllm.outputs import RequestError
from vllm.platforms import current_platform
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.metrics.loggers import StatLoggerManager
from vllm.v1.worker.worker_base import WorkerWrapperBase

from platform_plugins.guards.recovery import MODEL_FAULT
from platform_plugins.options import read_options

if TYPE_CHECKING:
    from platform_plugins.engine.health import DeviceHealth


def install_guards() -> None:
    _guard_scheduler()
    _guard_runner()
    _export_counters()
    _limit_grammars()
    _count_failures()


def _guard_scheduler() -> None:
    # Setting `scheduler_cls` displaces the user's, and those that diffusion and
    # prefix-LM models need.
    stock = SchedulerConfig.get_scheduler_cls

    @functools.wraps(stock)
    def get_scheduler_cls(self: SchedulerConfig) -> type:
        from platform_plugins.engine.scheduler import guarded_scheduler

        return guarded_scheduler(stock(self))

    SchedulerConfig.get_scheduler_cls = get_scheduler_cls


def _guard_runner() -> None:
    # Setting `worker_cls` displaces the user's, and CUDA checkpointing rejects any
    # worker class but vLLM's own.
    stock = WorkerWrapperBase.init_device

    @functools.wraps(stock)
    def init_device(self: WorkerWrapperBase) -> None:
        from platform_plugins.engine.gguf import prepare_gguf_worker
        from platform_plugins.engine.runner import guard_runner

        prepare_gguf_worker(self.vllm_config)  # a GPU's worker asks for the loader now
        stock(self)
        current_platform.prepare_worker(self.vllm_config)
        guard_runner(self.worker)

    WorkerWrapperBase.init_device = init_device


def _export_counters() -> None:
    # Merely declaring a `vllm.stat_logger_plugins` entry overrides
    # --disable-log-stats, even where we leave the machine to another platform.
    stock = StatLoggerManager.__init__

    @functools.wraps(stock)
    def __init__(self: StatLoggerManager, vllm_config: Any, *a: Any, **kw: Any) -> None:
        from platform_plugins.engine.metrics import GuardStatLogger

        stock(self, vllm_config, *a, **kw)
        # First, so that it takes our counts out of the stats before others read them.
        self.stat_loggers.insert(0, GuardStatLogger(vllm_config, self.engine_indexes))

    StatLoggerManager.__init__ = __init__


def _limit_grammars() -> None:
    # The platform's `validate_request` comes after vLLM has parsed the grammar.
    stock = InputProcessor._validate_params

    @functools.wraps(stock)
    def _validate_params(self: InputProcessor, params: Any, *a: Any, **kw: Any) -> Any:
        from platform_plugins.engine.request_limits import check_grammar

        if getattr(params, "structured_outputs", None) is not None:
            options = read_options(self.vllm_config.additional_config)
            if options.enforces("runaway"):
                check_grammar(params)
        return stock(self, params, *a, **kw)

    InputProcessor._validate_params = _validate_params


def _count_failures() -> None:
    # The counters would tell the API server too, but --disable-log-stats stops them.
    stock = RequestError.to_exception

    @functools.wraps(stock)
    def to_exception(self: RequestError) -> Exception:
        if self.code == MODEL_FAULT:
            _watch_health().count_failure()
        return stock(self)

    RequestError.to_exception = to_exception


@functools.cache
def _watch_health() -> "DeviceHealth":
    # vLLM has no hook into /health. Until a request fails, it stays vLLM's own.
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.exceptions import EngineDeadError

    from platform_plugins.engine.health import DeviceHealth

    stock, health = AsyncLLM.check_health, DeviceHealth()

    @functools.wraps(stock)
    async def check_health(self: AsyncLLM) -> None:
        await stock(self)
        health.look(self)
        if health.failing:
            raise EngineDeadError  # the only error that the route answers with 503

    AsyncLLM.check_health = check_health
    return health
