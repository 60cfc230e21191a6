"""The audit's hold on vLLM's engine, which a scheduler cannot otherwise reach."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from vllm.v1.engine import EngineCoreRequestType, core

from platform_plugins.guards.shared.startup_errors import recording_startup_error
from platform_plugins.mixing import Stock, patch, replaced


def step_until_idle(engine: core.EngineCore, must_stop: Callable[[], bool]) -> None:
    """No client is there yet to take the outputs."""
    with replaced(engine.scheduler, "make_stats", lambda *_, **__: None):
        while engine.scheduler.has_requests() or engine.batch_queue:
            if must_stop():
                return
            engine.post_step(engine.step_fn()[1])


def wake_after(engine: core.EngineCore, seconds: float) -> None:
    """An idle engine with a process of its own waits on this queue."""
    if queue := getattr(engine, "input_queue", None):
        wake_up = EngineCoreRequestType.WAKEUP, None
        timer = threading.Timer(seconds, queue.put_nowait, [wake_up])
        timer.daemon = True
        timer.start()


@cache
def call_the_audit() -> None:
    """Plugins load inside the engine's constructor, which is too late to wrap it."""
    starting: list[core.EngineCore] = []

    @patch(core.EngineCore, "_initialize_effective_attention_block_size")
    def remember_engine(stock: Stock, self: core.EngineCore) -> None:
        stock(self)
        starting[:] = [self]

    @patch(core, "enable_envs_cache")  # the constructor's last statement
    def examine(stock: Stock) -> None:
        stock()
        engine = starting.pop() if starting else None
        if engine and (audit := _audit_of(engine)):
            try:
                with recording_startup_error():
                    audit.before_serving(engine)
            except Exception:
                engine.model_executor.shutdown()
                raise

    @patch(core.EngineCore, "collective_rpc")
    def give_way(
        stock: Stock, self: core.EngineCore, method: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if audit := _audit_of(self):
            audit.before_worker_call(method)
        return stock(self, method, *args, **kwargs)


def _audit_of(engine: core.EngineCore) -> Any:
    dispatcher = getattr(getattr(engine, "scheduler", None), "guards", None)
    return dispatcher and dispatcher.parts.get("audit")
