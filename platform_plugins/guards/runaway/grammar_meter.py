"""Bounds the time that one request's grammar takes from the engine's steps.

A grammar can be quick for as long as a trial looks, and then explode. Its library takes
no interruption, so the engine leaves that thread behind and fails the request.
"""

from __future__ import annotations

import copy
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from platform_plugins.guards.runaway.sandbox import MAX_STALL_SECONDS
from platform_plugins.guards.runaway.trials import THREADS, why_given_up
from platform_plugins.mixing import mix_into, unmix

if TYPE_CHECKING:
    from vllm.v1.structured_output.backend_types import StructuredOutputBackend

    from platform_plugins.guards.runaway.trial_process import TrialProcess

T = TypeVar("T")

# What it takes beyond this adds up, and ends it on reaching a stall.
SECONDS_FOR_A_TOKEN = 0.1
_leaving = threading.Lock()


class _LeftBehind(BaseException):
    pass


def _metered(name: str, when_dropped: object, allowance: float = 0.0) -> Any:
    def method(self: MeteredGrammar, *args: Any) -> Any:
        if self.is_dropped:
            return when_dropped
        self.at_work = threading.current_thread(), (started := time.thread_time())
        try:
            result = getattr(super(MeteredGrammar, self), name)(*args)
        finally:
            with _leaving:
                self.at_work = None
                if self.is_dropped:
                    raise _LeftBehind
        self.debt = max(0.0, self.debt + time.thread_time() - started - allowance)
        if self.debt > MAX_STALL_SECONDS:
            self.drop()
        elif why := why_given_up(self):
            self.drop(f"cannot go on: {why}")
        return result

    return method


class MeteredGrammar(StructuredOutputGrammar):
    on_drop: Callable[[str], None]
    at_work: tuple[threading.Thread, float] | None = None
    debt, is_dropped = 0.0, False

    accept_tokens = _metered("accept_tokens", True)
    validate_tokens = _metered("validate_tokens", [])
    rollback = _metered("rollback", None)
    fill_bitmask = _metered("fill_bitmask", None, SECONDS_FOR_A_TOKEN)

    def is_terminated(self) -> bool:
        return self.is_dropped or super().is_terminated()

    def drop(self, why: str = "takes so long that it stalls other requests") -> None:
        self.is_dropped = True
        self.on_drop(why)

    def drop_if_stuck(self) -> bool:
        if self.is_dropped or (at_work := self.at_work) is None:
            return False
        thread, started = at_work
        now = time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0))
        if self.debt + now - started > MAX_STALL_SECONDS + SECONDS_FOR_A_TOKEN:
            os.setpriority(os.PRIO_PROCESS, thread.native_id or 0, 19)
            self.drop()
        return self.is_dropped


class MeteredGrammars(StructuredOutputManager):
    def start(self, is_timed: bool, trials: TrialProcess | None) -> None:
        self._is_timed, self._trials = is_timed, trials
        self.dropped: dict[str, str] = {}
        """Why, for each request that no grammar constrains any more."""
        # vLLM has one for two cores, so a slow grammar would hold up the others.
        if self.executor._max_workers < THREADS:
            self.executor: ThreadPoolExecutor = ThreadPoolExecutor(THREADS)

    def stop(self, requests: Iterable[Request]) -> None:
        """A grammar that is dropped from now on would leave its output free."""
        self._is_timed, self._trials = False, None
        for request in requests:
            if state := request.structured_output_request:
                unmix(state.grammar, MeteredGrammar)

    def _create_grammar(
        self, request: Request, backend: StructuredOutputBackend
    ) -> Any:
        if trials := self._trials:
            trials.check(request.sampling_params)
        # vLLM accepts the request's own setting, and then uses only the server's.
        if request.sampling_params.structured_outputs.disable_any_whitespace:
            backend = copy.copy(backend)
            backend.disable_any_whitespace = True
        grammar = super()._create_grammar(request, backend)
        if self._is_timed:
            on_drop = partial(self.dropped.__setitem__, request.request_id)
            mix_into(grammar, MeteredGrammar).on_drop = on_drop
        return grammar

    def grammar_bitmask(
        self, requests: dict[str, Request], request_ids: list[str], *args: Any
    ) -> Any:
        fill = partial(super().grammar_bitmask, requests, request_ids, *args)
        batch = [requests[request_id] for request_id in request_ids]
        return self.watched(fill, batch) if batch else fill()

    def watched(self, work: Callable[[], T], batch: Sequence[Request]) -> T:
        """Starts `work` again without each grammar in which it gets stuck."""
        if not self._is_timed:
            return work()
        future: Future[T] = Future()
        threading.Thread(target=_run, args=(work, future), daemon=True).start()
        while not wait([future], timeout=0.05).done:
            states = [request.structured_output_request for request in batch]
            with _leaving:
                stuck = {
                    s.structured_output_key for s in states if s.grammar.drop_if_stuck()
                }
            if stuck:
                # Or each of its copies would stall the engine in turn.
                for state in states:
                    if state.structured_output_key in stuck:
                        state.grammar.drop()
                self._leave_behind()
                return self.watched(work, batch)
        return future.result()

    def _leave_behind(self) -> None:
        self._grammar_bitmask = None
        if (pool := getattr(self, "executor_for_fillmask", None)) is not None:
            pool.shutdown(wait=False, cancel_futures=True)
            self.executor_for_fillmask = ThreadPoolExecutor(pool._max_workers)


def _run(work: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:  # noqa: BLE001 - raised by whoever still waits
        future.set_exception(error)
