"""Calls the guards' parts from vLLM's scheduler, and carries their messages."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.request import Request, RequestStatus

from platform_plugins import refusals, reliance
from platform_plugins.engine.guarding.outbox import Outbox
from platform_plugins.engine.guarding.verdicts import EngineVerdicts
from platform_plugins.guards import GUARDS
from platform_plugins.guards.base import ENABLED, FAILED, Messages, SchedulerPart
from platform_plugins.guards.dispatcher import Dispatcher
from platform_plugins.mixing import Mixin, replaced

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import ModelRunnerOutput

MODULE = "vllm.v1.core.sched.scheduler"
# The attribute of a SchedulerOutput that carries orders to the workers.
ORDERS = "platform_plugins_orders"
# The code of the error for a request whose numbers the model spoilt.
MODEL_FAULT = "non_finite_logits"
_ERROR_CODES = {
    "parameters": "validation_error",
    "wrong_output": "wrong_output",
    "engine": "engine_is_wrong",
}
# A worker's counts and failures wait this long on an engine that is never idle.
_SECONDS_BETWEEN_ROUTINE_REPORTS = 30.0


@dataclass(frozen=True)
class Reporting:
    """An order: this step has no tokens, and its output has `findings`."""

    failures: dict[str, str]
    """Why, for each guard that has failed in the scheduler."""
    is_routine: bool
    """No guard has asked for it, so it has only a `Status`."""


@dataclass(frozen=True)
class Status:
    """A finding in every report."""

    off: dict[str, str]
    """Why, for each guard that is."""
    counts: Counter[str]


class GuardedScheduler(Mixin):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.guards = Dispatcher("scheduler", self.vllm_config, self)
        self.verdicts = EngineVerdicts(self.vllm_config.parallel_config)
        self.is_updating_weights = False
        self.outbox = Outbox()
        # Before any token, the workers say which guards are on.
        self._needs_report = self.guards.options.guards != "off"
        self._awaits_report = False
        self._first_unreported_step: float | None = None
        self._gauges: dict[str, bool] = {}
        refusals.follow(self.guards.options)
        if self.guards.options.enforcing:
            reliance.start("limits", f"{__package__}.request_limits:hold_in_engine")
        if self.guards.parts:
            reliance.start("engine", f"{__package__}.core:call_guards_from_engine")

    @property
    def is_on_hold(self) -> bool:
        """Then no guard may run the model, or read its weights."""
        return self.pause_state != PauseState.UNPAUSED or self.is_updating_weights

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if self.verdicts.cause:
            self._turn_away(request)
        self.guards.call(SchedulerPart.request_added, request)

    def has_requests(self) -> bool:
        return super().has_requests() or self.outbox.is_due or self._wants_report()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self.guards.clock.steps += 1
        orders = Messages()
        is_wanted = self._wants_report()
        if is_wanted:
            self.guards.call(SchedulerPart.add_report_orders, orders)
        if is_wanted or self._is_routine_report_due():
            self._awaits_report, self._first_unreported_step = True, None
            orders.put(Reporting(dict(self.guards.failures), is_routine=not is_wanted))
        if self._awaits_report:
            # A cure can outdate the cache, so no token may follow it before its report.
            with self._paused():
                step = super().schedule(*args, **kwargs)
        elif self.guards.any_says_yes(SchedulerPart.runs_uncompiled):
            with self._limited():
                step = super().schedule(*args, **kwargs)
        else:
            step = super().schedule(*args, **kwargs)
        if step.total_num_scheduled_tokens and self._first_unreported_step is None:
            self._first_unreported_step = self.guards.clock.now()
        self.guards.call(SchedulerPart.add_orders, step, orders)
        if orders:
            setattr(step, ORDERS, orders)
        return step

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        # The guards come first: vLLM ignores the output of a request that has ended or
        # was preempted, so neither its client nor its grammar sees the token.
        orders = getattr(scheduler_output, ORDERS, None) or Messages()
        self.guards.call(SchedulerPart.inspect_output, model_runner_output, orders)
        if Reporting in orders:
            findings: Messages = (
                getattr(model_runner_output, "findings", None) or Messages()
            )
            self._take_report(orders, findings)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self.outbox.sort(outputs)
        return outputs

    def _update_request_with_output(
        self, request: Request, *args: Any, **kw: Any
    ) -> Any:
        tokens, stopped = super()._update_request_with_output(request, *args, **kw)
        if request.structured_output_request and not stopped:
            stopped = self.guards.any_says_yes(SchedulerPart.should_stop, request)
        if stopped:
            self.guards.call(SchedulerPart.request_finished, request)
        return tokens, stopped

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None and self.guards.counts and not reliance.broken("metrics"):
            stats.num_kv_fetch_reqs_by_stage.update(self.guards.take_counts())
        return stats

    def report_to_front_end(self) -> None:
        """The counts of start-up's steps need a step whose output reaches it."""
        self._needs_report = True

    def fail_request(self, request: Request, cause: str, message: str) -> None:
        """The cause "parameters" is a 400, "engine" a 503, and any other a 500."""
        self.guards.count_for(request, FAILED, cause)
        self.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        code = _ERROR_CODES.get(cause, MODEL_FAULT)
        error = EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[],
            finish_reason=FinishReason.ERROR,
            stop_reason=message,  # the `LLM` class shows this, and not `error`
            events=request.take_events(),
            trace_headers=request.trace_headers,
            error=RequestError(code=code, message=message, retryable=cause == "engine"),
        )
        self.outbox.end_with(request, error)

    def condemn(self, guard: str, cause: str | None) -> None:
        """No request starts until the guard calls this again, with no cause."""
        self.verdicts.set(guard, cause)
        for request in list(self.requests.values()) if cause else ():
            self._turn_away(request)

    def _turn_away(self, request: Request) -> None:
        has_begun = request.num_output_tokens or request.is_finished()
        if not (has_begun or getattr(request, "is_guards_own", False)):
            self.fail_request(request, "engine", str(self.verdicts.cause))

    def _wants_report(self) -> bool:
        if self._awaits_report:
            return False
        # Where each rank schedules, one rank's failure must wait for a routine report.
        if self.guards.failures and not self.guards.clock.counts_steps:
            return True
        if self._needs_report:
            return True
        return self.guards.any_says_yes(SchedulerPart.wants_report)

    def _is_routine_report_due(self) -> bool:
        if self._awaits_report or self._first_unreported_step is None:
            return False
        if self.guards.options.guards == "off":
            return False
        if not self.requests:  # vLLM runs this empty step anyway, to free their slots
            return True
        waited = self.guards.clock.now() - self._first_unreported_step
        return waited > _SECONDS_BETWEEN_ROUTINE_REPORTS

    def _take_report(self, orders: Messages, findings: Messages) -> None:
        reporting: Reporting = orders[Reporting]
        status = findings.read(Status) or self._status_without_workers(reporting)
        self.guards.counts.update(status.counts)
        running = self.guards.parts.keys() | self.guards.failures.keys()
        self.guards.turn_off({n: why for n, why in status.off.items() if n in running})
        for guard in GUARDS:
            is_on = guard.name not in status.off
            if not is_on:  # nothing would lift its verdict any more
                self.condemn(guard.name, None)
            if self._gauges.get(guard.name) != is_on:
                self._gauges[guard.name] = is_on
                self.guards.counts[ENABLED.key(guard.name)] = int(is_on)
        self._needs_report = self._awaits_report = False
        if not reporting.is_routine:
            self.guards.call(SchedulerPart.take_report, orders, findings)

    def _status_without_workers(self, reporting: Reporting) -> Status:
        off = {g.name: "the workers are not guarded" for g in GUARDS if g.worker}
        return Status(off | self.guards.off | reporting.failures, Counter())

    def _limited(self) -> AbstractContextManager[None]:
        """vLLM leaves memory for a compiled step, and an uncompiled one takes more."""
        config = self.vllm_config.scheduler_config
        budget = self.max_num_scheduled_tokens
        if not config.enable_chunked_prefill or config.disable_chunked_mm_input:
            return nullcontext()
        # A hybrid model's prompt advances by whole blocks.
        half = min(budget, max(budget // 2, self.block_size))
        return replaced(self, "max_num_scheduled_tokens", half)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        def set_state(state: PauseState) -> None:
            with replaced(logging.getLogger(MODULE), "disabled", True):
                self.set_pause_state(state)

        before = self.pause_state
        set_state(PauseState.PAUSED_ALL)
        yield
        set_state(before)
