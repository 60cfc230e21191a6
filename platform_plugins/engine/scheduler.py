"""The guards' part in vLLM's scheduler: acting on the sentinel's flags."""

import time
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from platform_plugins.engine import metrics
from platform_plugins.engine.eviction import evict_request_blocks
from platform_plugins.engine.mixing import mixed
from platform_plugins.guards.recovery import Retries
from platform_plugins.guards.sentinel import Fault
from platform_plugins.log import get_logger
from platform_plugins.options import read_options

logger = get_logger(__name__)


def guarded_scheduler(chosen: type) -> type:
    """`chosen` with the guards, if it can take them. The worker warns if it cannot."""
    return mixed(GuardedScheduler, chosen) if issubclass(chosen, Scheduler) else chosen


class GuardedScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._options = read_options(self.vllm_config.additional_config)
        self._guard_counts = metrics.GuardCounts()
        self._blocks_to_scrub: set[int] = set()
        self._observed: WeakSet[Request] = WeakSet()
        self._retries: WeakKeyDictionary[Request, Retries] = WeakKeyDictionary()

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        # This comes first: vLLM then ignores the request's output, here and in any step
        # still in flight, so neither its client nor its grammar sees the token.
        errors = []
        for request, fault in self._take_faults(model_runner_output):
            self._guard_counts.add(metrics.FLAGGED, fault.cause)
            if not self._options.enforcing:
                self._observe(request, fault)
                continue
            if fault.model_at_fault:
                self._evict(request)
                if self._try_recomputing(request, fault):
                    continue
            errors.append((request.client_index, self._fail(request, fault)))

        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for client_index, error in errors:
            outputs.setdefault(client_index, EngineCoreOutputs()).outputs.append(error)
        return outputs

    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None:
            self._guard_counts.move_to(stats)
        return stats

    def _get_new_block_ids_to_zero(self) -> list[int] | None:
        block_ids = super()._get_new_block_ids_to_zero()
        if self._blocks_to_scrub:
            block_ids = sorted(self._blocks_to_scrub.union(block_ids or ()))
            self._blocks_to_scrub.clear()
        return block_ids

    def _take_faults(
        self, output: ModelRunnerOutput
    ) -> Iterator[tuple[Request, Fault]]:
        flags = output.num_nans_in_logits
        if not flags or min(flags.values()) >= 0:
            return
        output.num_nans_in_logits = None
        for request_id, tokens in zip(
            output.req_ids, output.sampled_token_ids, strict=True
        ):
            request = self.requests.get(request_id)
            # A prompt's earlier chunks have a row of logits too, but emit no token.
            if not flags[request_id] or not tokens or request is None:
                continue
            dropped = request.drop_stale_output and request.num_stale_output_tokens > 0
            if not dropped and not request.is_finished():
                yield request, Fault.from_flag(flags[request_id])

    def _observe(self, request: Request, fault: Fault) -> None:
        if request not in self._observed:
            self._observed.add(request)
            self._report("would stop", request, fault)

    def _evict(self, request: Request) -> None:
        evicted, unshared = evict_request_blocks(self.kv_cache_manager, request)
        self._guard_counts.add(metrics.EVICTED, amount=len(evicted))
        self._blocks_to_scrub |= unshared

    def _try_recomputing(self, request: Request, fault: Fault) -> bool:
        running = request.status == RequestStatus.RUNNING
        # A request that was preempted with this step in flight only has to drop it.
        droppable = running or request.num_stale_output_tokens > 0
        retries = self._retries.setdefault(request, Retries())
        if not (
            self._options.recovery and droppable and retries.take(request.num_tokens)
        ):
            return False
        self._report("recomputes", request, fault)
        self._guard_counts.add(metrics.RECOMPUTED)
        # The request that poisoned a shared prefix may be about to do so again.
        request.prefix_cache_hit_limit = 0
        if running:
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        else:
            request.drop_stale_output = True
        return True

    def _fail(self, request: Request, fault: Fault) -> EngineCoreOutput:
        message = self._report("fails", request, fault)
        self._guard_counts.add(metrics.FAILED, fault.cause)
        self.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        code = "non_finite_logits" if fault.model_at_fault else "validation_error"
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
        message = fault.explain(
            request.sampling_params,
            position=request.num_output_tokens + 1,
            dtype=str(self.vllm_config.model_config.dtype).removeprefix("torch."),
        )
        log = (
            logger.error
            if action == "fails" and fault.model_at_fault
            else logger.warning
        )
        # %r, because a client can choose part of its request id.
        log("The sentinel %s request %r. %s", action, request.request_id, message)
        return message
