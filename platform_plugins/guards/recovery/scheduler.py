"""Takes a flagged request through its retries, to an answer or a named error."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from cachetools import TTLCache
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import Request, RequestStatus

from platform_plugins.guards.base import Mail, SchedulerPart
from platform_plugins.guards.headroom.structure import Plan
from platform_plugins.guards.recovery import RECOMPUTED, TRACED
from platform_plugins.guards.recovery.policy import (
    SECONDS_BEFORE_SETTLING,
    Retries,
    Widenings,
)
from platform_plugins.guards.sentinel.fault import Diagnosis, Fault, OwnRequest
from platform_plugins.guards.sentinel.scheduler import SentinelScheduler


@dataclass(frozen=True)
class Trace:
    request_ids: frozenset[str]


@dataclass(frozen=True)
class Diagnose:
    may_widen: dict[str, bool]
    """For each request, by its id."""
    settle: bool
    """Make a widened model fast again."""
    narrow_to: Plan | None
    """Undo every widening but these."""


@dataclass
class Report:
    diagnoses: dict[str, Diagnosis] = field(default_factory=dict)
    outdates_cache: bool = False
    settling: bool = False
    """No step may run until another `settle` has finished the work."""
    uncompiled: bool = False


class RecoveryScheduler(SchedulerPart):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._sentinel: SentinelScheduler = self.team.parts["sentinel"]
        self._now = self.team.clock.now
        self._retries: WeakKeyDictionary[Request, Retries] = WeakKeyDictionary()
        # So that a poisonous prompt stays cheap when it comes again.
        self._hopeless: TTLCache[Hashable, Diagnosis] = TTLCache(1024, 60, self._now)
        self._undiagnosed: dict[str, tuple[Request, Fault]] = {}
        self._widenings = Widenings()
        self._cached_before_trials: list[object] = []
        self._narrow_to: Plan | None = None
        self._settle_by: float | None = None
        self._uncompiled = False

    def take_over(self, request: Request, fault: Fault, orders: Mail) -> None:
        running, trace = request.status == RequestStatus.RUNNING, orders.read(Trace)
        # A request that was preempted with this step in flight only has to drop it.
        if not (running or request.num_stale_output_tokens):
            return self._sentinel.fail(request, fault)
        retries = self._retries.setdefault(request, Retries())
        if trace and request.request_id in trace.request_ids:
            self._undiagnosed[request.request_id] = request, fault
        elif retries.take(request.num_tokens):
            self._retry("recomputes", request, fault)
        elif known := self._hopeless.get(_sequence(request)):
            return self._sentinel.fail(request, replace(fault, diagnosis=known))
        else:
            self._retry("traces", request, fault)
            retries.start_tracing(request.num_tokens)

        # The request that poisoned a shared prefix may be about to do so again.
        request.prefix_cache_hit_limit = 0
        if self.owner.connector is None:  # which could fill the new blocks itself
            self._sentinel.scrubber.follow(request)
        if running:
            self._preempt(request)
        else:
            request.drop_stale_output = True

    def runs_uncompiled(self) -> bool:
        return self._uncompiled or bool(self._traced())

    def order(self, step: Any, orders: Mail) -> None:
        if (traced := self._traced()) and (
            now := traced & step.num_scheduled_tokens.keys()
        ):
            orders.put(Trace(frozenset(now)))

    def wants_report(self) -> bool:
        if self._widenings.are_on_trial and self._widenings.judge():
            self._narrow_to = self._widenings.plan
        narrows = self._narrow_to is not None
        return narrows or bool(self._undiagnosed) or self._should_settle()

    def ask(self, orders: Mail) -> None:
        settle = self._should_settle()
        may_widen = {
            request_id: not isinstance(request, OwnRequest)
            for request_id, (request, _) in self._undiagnosed.items()
        }
        orders.put(Diagnose(may_widen, settle, self._narrow_to))
        self._narrow_to = None
        if settle:
            self._widenings.keep_all()

    def take_report(self, orders: Mail, findings: Mail) -> None:
        asked: Diagnose = orders[Diagnose]
        report: Report = findings[Report]
        scrubber, self._uncompiled = self._sentinel.scrubber, report.uncompiled
        if asked.settle:
            self._settle_by = 0 if report.settling else None
        if report.outdates_cache:
            self.owner.reset_prefix_cache(reset_running_requests=True)
        elif asked.narrow_to is not None:
            # What was computed under the undone plan is rounded differently.
            scrubber.evict_since(self._cached_before_trials)
            for request in self.owner.running[::-1]:
                self._preempt(request)
        for request_id, diagnosis in report.diagnoses.items():
            request, fault = self._undiagnosed.pop(request_id)
            self.team.count_for(request, TRACED)
            if diagnosis.widening:
                if not self._widenings.are_on_trial:
                    self._cached_before_trials = scrubber.cached_blocks()
                self._widenings.add(request, diagnosis.widening)
                self._settle_by = self._now() + SECONDS_BEFORE_SETTLING
            if request.is_finished():  # its client has left
                continue
            fault, retries = replace(fault, diagnosis=diagnosis), self._retries[request]
            if retries.take_after(diagnosis):
                self._retry("recomputes", request, fault)
                retries.start_tracing(request.num_tokens)
            else:
                self._hopeless[_sequence(request)] = diagnosis
                self._sentinel.fail(request, fault)

    def _retry(self, action: str, request: Request, fault: Fault) -> None:
        self._sentinel.log(f"Recovery {action}", request, fault)
        self.team.count_for(request, RECOMPUTED)

    def _preempt(self, request: Request) -> None:
        self.owner.running.remove(request)
        self.owner._preempt_request(request, time.monotonic(), drop_stale_output=True)

    def _traced(self) -> set[str]:
        return {
            request.request_id
            for request, retries in (self._retries.items() if self._retries else ())
            if request.num_tokens < retries.traced_until and not request.is_finished()
        }

    def _should_settle(self) -> bool:
        if self._settle_by is None or self._undiagnosed:
            return False
        if self.owner.pause_state != PauseState.UNPAUSED:
            return False
        is_idle = not self.owner.has_unfinished_requests()
        is_due = self._now() >= self._settle_by and self._widenings.have_cured
        return is_idle or (is_due and not self._traced())


def _sequence(request: Request) -> Hashable:
    images = tuple(feature.identifier for feature in request.mm_features)
    adapter = request.lora_request and request.lora_request.lora_int_id
    embeds = request.prompt_embeds
    vectors = None if embeds is None else embeds.float().numpy().tobytes()
    tokens = tuple(request.all_token_ids)
    return hash((tokens, images, vectors, adapter, request.cache_salt))
