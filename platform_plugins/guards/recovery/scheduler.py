"""Takes a flagged request through its retries, to an answer or a named error."""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from cachetools import TTLCache
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import Request, RequestStatus

from platform_plugins.guards.base import Messages, SchedulerPart
from platform_plugins.guards.recovery import RECOMPUTED, TRACED
from platform_plugins.guards.recovery.policy import (
    SECONDS_BEFORE_RECOMPILING,
    Retries,
    Widenings,
)
from platform_plugins.guards.shared.eviction import Scrubber
from platform_plugins.guards.shared.fault import (
    Diagnosis,
    Fault,
    OwnRequest,
    fail_request,
    log_fault,
)
from platform_plugins.guards.shared.sites import Plan

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler

    from platform_plugins.guards.dispatcher import Dispatcher


@dataclass(frozen=True)
class Trace:
    request_ids: frozenset[str]


@dataclass(frozen=True)
class Case:
    may_widen: bool
    has_infinite_logits: bool
    """Whether an overflow in the head would explain its flag."""


@dataclass(frozen=True)
class Diagnose:
    cases: dict[str, Case]
    """By request id."""
    recompile: bool
    """Make a widened model fast again."""
    narrow_to: Plan | None
    """Undo every widening but these."""


@dataclass
class Report:
    diagnoses: dict[str, Diagnosis] = field(default_factory=dict)
    outdates_cache: bool = False
    is_recompiling: bool = False
    """No step may run until another `recompile` has finished the work."""
    uncompiled: bool = False


class RecoveryScheduler(SchedulerPart):
    def __init__(self, dispatcher: Dispatcher, scheduler: Scheduler) -> None:
        super().__init__(dispatcher, scheduler)
        self._scrubber = Scrubber.of(self.scheduler)
        self._now = self.dispatcher.clock.now
        self._retries: WeakKeyDictionary[Request, Retries] = WeakKeyDictionary()
        # So that a poisonous prompt stays cheap when it comes again.
        self._hopeless: TTLCache[Hashable, Diagnosis] = TTLCache(1024, 60, self._now)
        self._undiagnosed: dict[str, tuple[Request, Fault]] = {}
        self._widenings = Widenings()
        self._cached_before_trials: list[object] = []
        self._narrow_to: Plan | None = None
        self._recompile_by: float | None = None
        self._uncompiled = False

    def take_over(self, request: Request, fault: Fault, orders: Messages) -> bool:
        running, trace = request.status == RequestStatus.RUNNING, orders.read(Trace)
        # A request that was preempted with this step in flight only has to drop it.
        if not (running or request.num_stale_output_tokens):
            return False
        retries = self._retries.setdefault(request, Retries())
        if trace and request.request_id in trace.request_ids:
            self._undiagnosed[request.request_id] = request, fault
        elif retries.take(request.num_tokens):
            self._retry("recomputes", request, fault)
        elif known := self._hopeless.get(_sequence(request)):
            fail_request(self.scheduler, request, replace(fault, diagnosis=known))
            return True
        else:
            self._retry("traces", request, fault)
            retries.start_tracing(request.num_tokens)

        # The request that poisoned a shared prefix may be about to do so again.
        request.prefix_cache_hit_limit = 0
        if self.scheduler.connector is None:  # which could fill the new blocks itself
            self._scrubber.follow(request)
        if running:
            self._preempt(request)
        else:
            request.drop_stale_output = True
        return True

    def turn_off(self) -> None:
        # The report that says whether a cure has outdated the cache may be lost.
        if self._undiagnosed or self._recompile_by is not None:
            self.scheduler.reset_prefix_cache(reset_running_requests=True)

    def runs_uncompiled(self) -> bool:
        return self._uncompiled or bool(self._retries and self._traced())

    def add_orders(self, step: SchedulerOutput, orders: Messages) -> None:
        if not self._retries:
            return
        if traced := self._traced().intersection(step.num_scheduled_tokens):
            orders.put(Trace(frozenset(traced)))

    def wants_report(self) -> bool:
        if self._widenings.are_on_trial and self._widenings.judge():
            self._narrow_to = self._widenings.plan
        narrows = self._narrow_to is not None
        return narrows or bool(self._undiagnosed) or self._should_recompile()

    def add_report_orders(self, orders: Messages) -> None:
        recompile = self._should_recompile()
        cases = {
            request_id: Case(
                may_widen=not isinstance(request, OwnRequest) or request.may_widen,
                has_infinite_logits=fault.may_be_infinite,
            )
            for request_id, (request, fault) in self._undiagnosed.items()
        }
        orders.put(Diagnose(cases, recompile, self._narrow_to))
        self._narrow_to = None
        if recompile:
            self._widenings.keep_all()

    def take_report(self, orders: Messages, findings: Messages) -> None:
        asked: Diagnose = orders[Diagnose]
        report: Report = findings[Report]
        self._uncompiled = report.uncompiled
        if asked.recompile:
            self._recompile_by = 0 if report.is_recompiling else None
        if report.outdates_cache:
            self.scheduler.reset_prefix_cache(reset_running_requests=True)
        elif asked.narrow_to is not None:
            # What was computed under the undone plan is rounded differently.
            self._scrubber.evict_since(self._cached_before_trials)
            for request in self.scheduler.running[::-1]:
                self._preempt(request)
        for request_id, diagnosis in report.diagnoses.items():
            request, fault = self._undiagnosed.pop(request_id)
            self.dispatcher.count_for(request, TRACED)
            if diagnosis.widening:
                if not self._widenings.are_on_trial:
                    self._cached_before_trials = self._scrubber.cached_blocks()
                self._widenings.add(request, diagnosis.widening)
                self._recompile_by = self._now() + SECONDS_BEFORE_RECOMPILING
            if request.is_finished():  # its client has left
                continue
            fault, retries = replace(fault, diagnosis=diagnosis), self._retries[request]
            if retries.take_after(diagnosis):
                self._retry("recomputes", request, fault)
                retries.start_tracing(request.num_tokens)
            else:
                self._hopeless[_sequence(request)] = diagnosis
                fail_request(self.scheduler, request, fault)

    def _retry(self, action: str, request: Request, fault: Fault) -> None:
        log_fault(f"Recovery {action}", request, fault, self.config)
        self.dispatcher.count_for(request, RECOMPUTED)

    def _preempt(self, request: Request) -> None:
        self.scheduler.running.remove(request)
        self.scheduler._preempt_request(
            request, time.monotonic(), drop_stale_output=True
        )

    def _traced(self) -> set[str]:
        return {
            request.request_id
            for request, retries in self._retries.items()
            if request.num_tokens < retries.traced_until and not request.is_finished()
        }

    def _should_recompile(self) -> bool:
        if self._recompile_by is None or self._undiagnosed:
            return False
        if self.scheduler.pause_state != PauseState.UNPAUSED:
            return False
        is_idle = not self.scheduler.has_unfinished_requests()
        is_due = self._now() >= self._recompile_by and self._widenings.have_cured
        return is_idle or (is_due and not self._traced())


def _sequence(request: Request) -> Hashable:
    images = tuple(feature.identifier for feature in request.mm_features)
    adapter = request.lora_request and request.lora_request.lora_int_id
    embeds = request.prompt_embeds
    vectors = None if embeds is None else embeds.float().numpy().tobytes()
    tokens = tuple(request.all_token_ids)
    return hash((tokens, images, vectors, adapter, request.cache_salt))
