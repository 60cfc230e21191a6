"""Calls the guards' scheduler parts from vLLM's engine, which they cannot reach."""

from functools import cache
from typing import Any

from vllm.v1.engine import core

from platform_plugins.guards.base import SchedulerPart
from platform_plugins.guards.dispatcher import Dispatcher
from platform_plugins.guards.shared.startup_errors import recording_startup_error
from platform_plugins.mixing import Stock, patch


@cache
def call_guards_from_engine() -> None:
    """Plugins load inside the engine's constructor, which is too late to wrap it."""
    starting: list[core.EngineCore] = []

    @patch(core.EngineCore, "_initialize_effective_attention_block_size")
    def remember_engine(stock: Stock, self: core.EngineCore) -> None:
        stock(self)
        starting[:] = [self]

    @patch(core, "enable_envs_cache")  # the constructor's last statement
    def announce_serving(stock: Stock) -> None:
        stock()
        engine = starting.pop() if starting else None
        if engine and (guards := _guards_of(engine)):
            queue = getattr(engine, "output_queue", None)
            engine.scheduler.verdicts.to_front_ends = queue
            try:
                with recording_startup_error():
                    guards.call(SchedulerPart.before_serving, engine)
                    guards.call(SchedulerPart.check_readiness, engine)
            except Exception:
                engine.model_executor.shutdown()
                raise
            engine.scheduler.report_to_front_end()

    @patch(core.EngineCore, "collective_rpc")
    def announce_call(
        stock: Stock, self: core.EngineCore, method: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if guards := _guards_of(self):
            if method in ("start_weight_update", "finish_weight_update"):
                self.scheduler.is_updating_weights = method == "start_weight_update"
            guards.call(SchedulerPart.before_worker_call, method)
        return stock(self, method, *args, **kwargs)

    @patch(core.EngineCore, "wake_up")
    def announce_wake(
        stock: Stock, self: core.EngineCore, *args: Any, **kwargs: Any
    ) -> Any:
        result = stock(self, *args, **kwargs)
        if guards := _guards_of(self):
            guards.call(SchedulerPart.after_wake)
        return result


def _guards_of(engine: core.EngineCore) -> Dispatcher | None:
    return getattr(getattr(engine, "scheduler", None), "guards", None)
