"""An engine that is known to give wrong output answers 503, until it is right again."""

from __future__ import annotations

from http import HTTPStatus
from typing import TYPE_CHECKING

from vllm.exceptions import GracefulHTTPError
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

if TYPE_CHECKING:
    from queue import Queue

    from vllm.config import ParallelConfig

# An output whose request id ends with this is no request's. It tells every front end
# why one engine is wrong, or that it is right again.
_NOTICE = "platform-plugins-notice"


class EngineVerdicts:
    """In the engine."""

    def __init__(self, parallel: ParallelConfig) -> None:
        self._parallel = parallel
        self._causes: dict[str, str] = {}
        self.to_front_ends: Queue[tuple[int, EngineCoreOutputs]] | None = None
        """None where the engine is in its caller's process."""

    @property
    def cause(self) -> str | None:
        return next(iter(self._causes.values()), None)

    def set(self, guard: str, cause: str | None) -> None:
        before = self.cause
        self._causes.pop(guard, None)
        if cause:
            self._causes[guard] = cause
        if self.cause == before or self.to_front_ends is None:
            return
        # Not with a step's outputs: it must precede the reply to a weights' reload.
        name = f"{self._parallel.data_parallel_index}-{_NOTICE}"
        for index in range(self._parallel._api_process_count):
            notice = EngineCoreOutput(name, [], stop_reason=self.cause)
            self.to_front_ends.put_nowait((index, EngineCoreOutputs(outputs=[notice])))


class KnownVerdicts:
    """In a front end."""

    def __init__(self) -> None:
        self._by_engine: dict[str, str | None] = {}

    def take(self, output: EngineCoreOutput) -> None:
        if output.request_id.endswith(_NOTICE):
            self._by_engine[output.request_id] = output.stop_reason

    def raise_if_wrong(self, engines: int) -> None:
        """If at least that many are."""
        causes = [cause for cause in self._by_engine.values() if cause]
        if len(causes) >= engines:
            raise GracefulHTTPError(causes[0], HTTPStatus.SERVICE_UNAVAILABLE)
