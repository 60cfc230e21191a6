"""Steps and wakes vLLM's engine for a guard's own requests."""

import threading
from collections.abc import Callable

from vllm.v1.engine import EngineCoreOutput, EngineCoreRequestType, core

from platform_plugins.guards.shared.startup_errors import StartupError
from platform_plugins.mixing import replaced


def step_until_idle(
    engine: core.EngineCore, must_stop: Callable[[], bool]
) -> list[EngineCoreOutput]:
    """Returns the outputs, which no client is there yet to take."""
    outputs: list[EngineCoreOutput] = []
    with replaced(engine.scheduler, "make_stats", lambda *_, **__: None):
        while engine.scheduler.has_requests() or engine.batch_queue:
            if must_stop():
                break
            try:
                by_client, has_run_model = engine.step_fn()
                engine.post_step(has_run_model)
            except Exception as error:  # no engine can go on after half a step
                raise StartupError(
                    f"{type(error).__name__}: {error} That ended a step of the "
                    "start-up checks, which --no-audit and --no-preflight leave out."
                ) from error
            for batch in (by_client or {}).values():
                outputs += batch.outputs
    return outputs


def wake_after(engine: core.EngineCore, seconds: float) -> None:
    """An idle engine with a process of its own waits on this queue."""
    if queue := getattr(engine, "input_queue", None):
        wake_up = EngineCoreRequestType.WAKEUP, None
        timer = threading.Timer(seconds, queue.put_nowait, [wake_up])
        timer.daemon = True
        timer.start()
