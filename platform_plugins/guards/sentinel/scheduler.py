"""Takes a flagged token back, and fails its request unless recovery takes it over."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakSet

from vllm.v1.request import Request

from platform_plugins.guards.base import Messages, SchedulerPart
from platform_plugins.guards.sentinel import EVICTED, FLAGGED
from platform_plugins.guards.sentinel.reading import (
    faults_in,
    may_have_faults,
    take_flags,
)
from platform_plugins.guards.shared.eviction import Scrubber
from platform_plugins.guards.shared.fault import (
    Fault,
    OwnRequest,
    fail_request,
    log_fault,
    takes_output,
)

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput

    from platform_plugins.guards.dispatcher import Dispatcher


@dataclass(frozen=True)
class Scrub:
    """An order to zero these blocks' recurrent states. vLLM zeroes keys and values."""

    block_ids: list[int]


class DummyWeights:
    """A finding: flat logits are to be expected."""


class SentinelScheduler(SchedulerPart):
    def __init__(self, dispatcher: Dispatcher, scheduler: Scheduler) -> None:
        super().__init__(dispatcher, scheduler)
        self._scrubber = Scrubber.of(self.scheduler)
        self._observed: WeakSet[Request] = WeakSet()
        self._vocab_size = self.config.model_config.get_vocab_size()
        self._flat = True

    def add_orders(self, step: SchedulerOutput, orders: Messages) -> None:
        if dirty := self._scrubber.take():
            fresh = step.new_block_ids_to_zero or ()
            step.new_block_ids_to_zero = sorted(dirty.union(fresh))
            orders.put(Scrub(sorted(dirty)))

    def inspect_output(self, output: ModelRunnerOutput, orders: Messages) -> None:
        flags = take_flags(output)
        if may_have_faults(output, flags):
            self._act_on_faults(output, flags, orders)
        if flags:
            self.dispatcher.call(SchedulerPart.take_readings, flags)

    def _act_on_faults(
        self, output: ModelRunnerOutput, flags: dict[str, int], orders: Messages
    ) -> None:
        requests = self.scheduler.requests
        faults = faults_in(output, flags, requests, self._vocab_size, self._flat)
        for request_id, fault in faults.items():
            request = requests.get(request_id)
            if request is None or not takes_output(request):
                continue
            self.dispatcher.count_for(request, FLAGGED, fault.cause)
            if not self.options.enforcing:
                if request not in self._observed:
                    self._observed.add(request)
                    log_fault("The sentinel would stop", request, fault, self.config)
                continue
            if fault.model_at_fault:
                evicted = self._scrubber.evict(request)
                self.dispatcher.count_for(request, EVICTED, amount=evicted)
            if not self._hand_over(request, fault, orders):
                fail_request(self.scheduler, request, fault)

    def _hand_over(self, request: Request, fault: Fault, orders: Messages) -> bool:
        """Whether another guard takes the request."""
        if not fault.model_at_fault:
            return False
        if isinstance(request, OwnRequest) and not request.is_traced:
            return False
        hook = SchedulerPart.take_over
        return self.dispatcher.any_says_yes(hook, request, fault, orders)

    def take_report(self, orders: Messages, findings: Messages) -> None:
        self._flat = DummyWeights not in findings
