"""Takes a flagged token back, and fails its request unless recovery takes it over."""

import logging
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from vllm.v1.request import Request

from platform_plugins.guards.base import Mail, SchedulerPart
from platform_plugins.guards.sentinel import EVICTED, FLAGGED
from platform_plugins.guards.sentinel.eviction import Scrubber
from platform_plugins.guards.sentinel.fault import Fault, OwnRequest
from platform_plugins.guards.sentinel.reading import faults_in
from platform_plugins.log import get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class Scrub:
    """An order to zero these blocks' recurrent states. vLLM zeroes keys and values."""

    block_ids: list[int]


class DummyWeights:
    """A finding: flat logits are to be expected."""


class SentinelScheduler(SchedulerPart):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.scrubber = Scrubber(self.owner.kv_cache_manager)
        self._observed: WeakSet[Request] = WeakSet()
        self._vocab_size = self.config.model_config.get_vocab_size()
        self._flat = True

    def order(self, step: Any, orders: Mail) -> None:
        if dirty := self.scrubber.take():
            fresh = step.new_block_ids_to_zero or ()
            step.new_block_ids_to_zero = sorted(dirty.union(fresh))
            orders.put(Scrub(sorted(dirty)))

    def inspect(self, output: Any, orders: Mail) -> None:
        requests = self.owner.requests
        faults = faults_in(output, requests, self._vocab_size, self._flat)
        for request_id, fault in faults.items():
            if (request := requests.get(request_id)) is None or request.is_finished():
                continue
            if request.drop_stale_output and request.num_stale_output_tokens > 0:
                continue
            self.team.count_for(request, FLAGGED, fault.cause)
            if not self.options.enforcing:
                if request not in self._observed:
                    self._observed.add(request)
                    self.log("The sentinel would stop", request, fault)
                continue
            if fault.model_at_fault:
                evicted = self.scrubber.evict(request)
                self.team.count_for(request, EVICTED, amount=evicted)
            recovery = self.team.parts.get("recovery")
            is_wanted = not isinstance(request, OwnRequest) or request.is_traced
            if fault.model_at_fault and recovery and is_wanted:
                recovery.take_over(request, fault, orders)
            else:
                self.fail(request, fault)

    def take_report(self, orders: Mail, findings: Mail) -> None:
        self._flat = DummyWeights not in findings

    def fail(self, request: Request, fault: Fault) -> None:
        level = logging.ERROR if fault.model_at_fault else logging.WARNING
        message = self.log("The sentinel fails", request, fault, level)
        self.owner.fail_request(request, fault.cause, message)

    def log(
        self, action: str, request: Request, fault: Fault, level: int = logging.WARNING
    ) -> str:
        message = fault.explain(request, self.config)
        if isinstance(request, OwnRequest):
            request.faults.append((fault, message))
            return message
        # %r, because a client can choose part of its request id.
        logger.log(level, "%s request %r. %s", action, request.request_id, message)
        return message
