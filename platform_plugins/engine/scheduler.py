"""The guards' part in vLLM's scheduler: failing or recovering flagged requests."""

import time
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from cachetools import TTLCache
from vllm.outputs import RequestError
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from platform_plugins.engine import metrics
from platform_plugins.engine.eviction import Scrubber
from platform_plugins.engine.faults import faults_in
from platform_plugins.engine.runaway import RunawayScheduler
from platform_plugins.guards.recovery import (
    MODEL_FAULT,
    SECONDS_BEFORE_SETTLING,
    Diagnosis,
    Orders,
    Report,
    Retries,
    Widenings,
)
from platform_plugins.guards.sentinel import Fault
from platform_plugins.log import get_logger
from platform_plugins.mixing import mixed, replaced

logger = get_logger(__name__)

# The attribute of a SchedulerOutput that carries our `Orders` to the workers.
ORDERS = "platform_plugins_orders"
_NO_ORDERS = Orders()
_BAD_REQUEST = "validation_error"


def guarded_scheduler(chosen: type) -> type:
    """`chosen` with the guards, if it can take them. The worker warns if it cannot."""
    return mixed(GuardedScheduler, chosen) if issubclass(chosen, Scheduler) else chosen


class GuardedScheduler(RunawayScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scrubber = Scrubber(self.kv_cache_manager)
        self._observed: WeakSet[Request] = WeakSet()
        self._retries: WeakKeyDictionary[Request, Retries] = WeakKeyDictionary()
        # So that a poisonous prompt stays cheap when it comes again.
        self._hopeless: TTLCache[Hashable, Diagnosis] = TTLCache(1024, ttl=60)
        self._widenings = Widenings()
        self._cached_before_trials: list[object] = []
        self._has_real_weights = True
        self._vocab_size = self.vllm_config.model_config.get_vocab_size()
        self._undiagnosed: dict[str, tuple[Request, Fault]] = {}
        # The first report brings the counts of what the guards did at load.
        self._wants_report = self._options.guards != "off"
        self._awaits_report = False
        self._settle_by: float | None = None
        self._uncompiled = False

    def has_requests(self) -> bool:
        return super().has_requests() or self._wants_report or self._should_settle()

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        diagnose, narrow_to = None, None
        is_on_trial = self._widenings.are_on_trial and not self._awaits_report
        if is_on_trial and self._widenings.judge():
            narrow_to = self._widenings.plan
        settle, traced = self._should_settle(), self._traced()
        step = partial(super().schedule, *args, **kwargs)
        if self._wants_report or self._awaits_report or settle or narrow_to is not None:
            # A cure can outdate the cache, so no token may follow it before its report.
            with replaced(self, "_pause_state", PauseState.PAUSED_ALL):
                output = step()
            if not self._awaits_report:
                diagnose = tuple(self._undiagnosed)
                self._wants_report, self._awaits_report = False, True
                if settle:
                    self._widenings.keep_all()
        elif traced or self._uncompiled:
            with replaced(self, "max_num_scheduled_tokens", self._uncompiled_budget()):
                output = step()
        else:
            output = step()
        trace = traced.intersection(output.num_scheduled_tokens) if traced else traced
        if dirty := frozenset(self._scrubber.take()):
            fresh = output.new_block_ids_to_zero or ()
            output.new_block_ids_to_zero = sorted(dirty.union(fresh))
        if trace or dirty or diagnose is not None:
            setattr(output, ORDERS, Orders(trace, dirty, diagnose, settle, narrow_to))
        return output

    def _traced(self) -> frozenset[str]:
        return frozenset(
            request.request_id
            for request, retries in self._retries.items()
            if request.num_tokens < retries.traced_until and not request.is_finished()
        )

    def _uncompiled_budget(self) -> int:
        """vLLM leaves memory for a compiled step, and an uncompiled one takes more."""
        config, whole = self.scheduler_config, self.max_num_scheduled_tokens
        if not config.enable_chunked_prefill or config.disable_chunked_mm_input:
            return whole
        # A hybrid model's prompt advances by whole blocks.
        return min(whole, max(whole // 2, self.block_size))

    def _should_settle(self) -> bool:
        if self._settle_by is None or self._undiagnosed:
            return False
        if self.pause_state != PauseState.UNPAUSED:
            return False
        is_idle = not self.has_unfinished_requests()
        is_due = time.monotonic() >= self._settle_by and self._widenings.have_cured
        return is_idle or (is_due and not self._traced())

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        # This comes first: vLLM then ignores the request's output, here and in any step
        # still in flight, so neither its client nor its grammar sees the token.
        orders: Orders = getattr(scheduler_output, ORDERS, _NO_ORDERS)
        failures = []
        for request, fault in self._take_faults(model_runner_output):
            self._guard_counts.add(metrics.FLAGGED, fault.cause)
            if not self._options.enforcing:
                self._observe(request, fault)
            elif not fault.model_at_fault:
                failures.append((request, fault))
            elif final := self._recover(request, fault, orders):
                failures.append((request, final))
        if orders.diagnose is not None:
            # A worker that has no guards answers with no report.
            report = getattr(model_runner_output, "report", Report())
            self._uncompiled = report.uncompiled
            self._has_real_weights = report.has_real_weights
            if orders.settle:
                self._settle_by = 0 if report.settling else None
            failures += self._take_report(report, orders)
        errors = [(r.client_index, self._fail(r, fault)) for r, fault in failures]
        for request, message in self._overrun_grammars():
            errors.append(
                (request.client_index, self._end(request, _BAD_REQUEST, message))
            )

        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for client_index, error in errors:
            outputs.setdefault(client_index, EngineCoreOutputs()).outputs.append(error)
        return outputs

    def _take_faults(
        self, output: ModelRunnerOutput
    ) -> Iterator[tuple[Request, Fault]]:
        if not self._options.runs("sentinel"):
            return
        faults = faults_in(
            output, self.requests, self._vocab_size, self._has_real_weights
        )
        for request_id, fault in faults.items():
            if (request := self.requests.get(request_id)) is None:
                continue
            dropped = request.drop_stale_output and request.num_stale_output_tokens > 0
            if not dropped and not request.is_finished():
                yield request, fault

    def _observe(self, request: Request, fault: Fault) -> None:
        if request not in self._observed:
            self._observed.add(request)
            self._report("would stop", request, fault)

    def _recover(self, request: Request, fault: Fault, orders: Orders) -> Fault | None:
        """Returns the fault to fail the request with, or None if it goes on."""
        self._guard_counts.add(metrics.EVICTED, amount=self._scrubber.evict(request))
        running = request.status == RequestStatus.RUNNING
        # A request that was preempted with this step in flight only has to drop it.
        if not (
            self._options.recovery and (running or request.num_stale_output_tokens)
        ):
            return fault
        retries = self._retries.setdefault(request, Retries())
        if request.request_id in orders.trace:
            self._undiagnosed[request.request_id] = request, fault
            self._wants_report = True
        elif retries.take(request.num_tokens):
            self._report("recomputes", request, fault)
        elif known := self._hopeless.get(_sequence(request)):
            return replace(fault, diagnosis=known)
        else:
            self._report("traces", request, fault)
            retries.start_tracing(request.num_tokens)

        if request.request_id not in self._undiagnosed:
            self._guard_counts.add(metrics.RECOMPUTED)
        # The request that poisoned a shared prefix may be about to do so again.
        request.prefix_cache_hit_limit = 0
        if self.connector is None:  # which could fill the new blocks itself
            self._scrubber.follow(request)
        if running:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        else:
            request.drop_stale_output = True
        return None

    def _take_report(
        self, report: Report, orders: Orders
    ) -> list[tuple[Request, Fault]]:
        self._awaits_report = False
        counts, failures = self._guard_counts, []
        for guard in report.guards_on:
            counts.add(metrics.ENABLED, guard)
        counts.add(metrics.PREFLIGHT, amount=report.preflight_findings)
        counts.add(metrics.RESCALED, "calibration", report.headroom_sites)
        counts.add(metrics.RESCALED, "request", report.widened)
        if report.outdates_cache:
            self.reset_prefix_cache(reset_running_requests=True)
        elif orders.narrow_to is not None:
            # What was computed under the undone plan is rounded differently.
            self._scrubber.evict_since(self._cached_before_trials)
            while self.running:
                request = self.running.pop()
                self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        if report.widened and not self._widenings.are_on_trial:
            self._cached_before_trials = self._scrubber.cached_blocks()
        for request_id in orders.diagnose or ():
            diagnosis = report.diagnoses[request_id]
            request, fault = self._undiagnosed.pop(request_id)
            fault = replace(fault, diagnosis=diagnosis)
            counts.add(metrics.TRACED)
            if diagnosis.widening:
                self._widenings.add(request, diagnosis.widening)
                self._settle_by = time.monotonic() + SECONDS_BEFORE_SETTLING
            if request.is_finished():  # its client has left
                continue
            retries = self._retries[request]
            if retries.take_after(diagnosis):
                self._report("recomputes", request, fault)
                counts.add(metrics.RECOMPUTED)
                retries.start_tracing(request.num_tokens)
            else:
                self._hopeless[_sequence(request)] = diagnosis
                failures.append((request, fault))
        return failures

    def _fail(self, request: Request, fault: Fault) -> EngineCoreOutput:
        message = self._report("fails", request, fault)
        self._guard_counts.add(metrics.FAILED, fault.cause)
        code = MODEL_FAULT if fault.model_at_fault else _BAD_REQUEST
        return self._end(request, code, message)

    def _end(self, request: Request, code: str, message: str) -> EngineCoreOutput:
        self.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        return EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[],
            finish_reason=request.get_finished_reason(),
            stop_reason=message,  # the `LLM` class shows this, and not `error`
            events=request.take_events(),
            trace_headers=request.trace_headers,
            error=RequestError(code=code, message=message),
        )

    def _report(self, action: str, request: Request, fault: Fault) -> str:
        message = fault.explain(request, self.vllm_config)
        log = (
            logger.error
            if action == "fails" and fault.model_at_fault
            else logger.warning
        )
        guard = "Recovery" if action in ("recomputes", "traces") else "The sentinel"
        # %r, because a client can choose part of its request id.
        log("%s %s request %r. %s", guard, action, request.request_id, message)
        return message


def _sequence(request: Request) -> Hashable:
    images = tuple(feature.identifier for feature in request.mm_features)
    adapter = request.lora_request and request.lora_request.lora_int_id
    embeds = request.prompt_embeds
    vectors = None if embeds is None else embeds.float().numpy().tobytes()
    tokens = tuple(request.all_token_ids)
    return hash((tokens, images, vectors, adapter, request.cache_salt))
