"""Runs a check's requests through vLLM's scheduler, unseen by clients and metrics."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import Request, RequestStatus

from platform_plugins.checks.asks import Answer, Ask, Check, Generate, Score
from platform_plugins.guards.audit.examination import Feature
from platform_plugins.guards.base import SchedulerPart
from platform_plugins.guards.shared.eviction import cached_ids, evict_cached
from platform_plugins.guards.shared.fault import Fault, OwnRequest
from platform_plugins.mixing import Mixin, Stock, mix_into, patch

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler

# No front end has this index.
_CLIENT = 1 << 20
PREFIX = "audit-"


class AuditRequest(OwnRequest):
    def __init__(
        self,
        ask: Ask,
        reads_cache: bool,
        hasher: Any,
        is_traced: bool,
        suspect: Request | None,
    ) -> None:
        """It has a `suspect`'s images, adapter and place in the queue."""
        name = f"{PREFIX}{uuid.uuid4().hex}"
        if isinstance(ask, Generate):
            salt, cached = ask.salt, len(ask.prompt) if reads_cache else 0
        elif ask.cached and suspect:
            salt, cached = suspect.cache_salt, ask.cached
        else:
            salt, cached = name, 0
        inherited = ("mm_features", "lora_request", "priority", "arrival_time")
        wanted: dict[str, Any] = (
            {"max_tokens": ask.count, "logprobs": 1}
            if isinstance(ask, Generate)
            else {
                "max_tokens": 1,
                "prompt_logprobs": 1,
                "prompt_logprob_start": len(ask.prompt) - ask.count - 1,
            }
        )
        params = SamplingParams(
            temperature=0,
            seed=0,  # or it would draw one, and shift those that --seed gives
            ignore_eos=True,
            skip_reading_prefix_cache=not cached,
            **wanted,
        )
        super().__init__(
            name,
            list(ask.prompt),
            params,
            None,
            client_index=_CLIENT,
            cache_salt=salt,
            block_hasher=hasher,
            **{field: getattr(suspect, field) for field in inherited if suspect},
        )
        # With any limit, vLLM asks no connector for blocks.
        self.prefix_cache_hit_limit = self.get_max_cache_hit_length(cached)
        self.ask, self.is_answered, self.is_traced = ask, False, is_traced
        self._rows: list[list[float]] = []
        self._error: str | None = None

    def take(self, output: EngineCoreOutput, sampled: Any) -> None:
        scores = output.new_prompt_logprobs_tensors
        if rows := scores if isinstance(self.ask, Score) else sampled:
            self._rows += rows.logprobs[:, :2].tolist()
        if output.error:
            self._error = output.error.message
        self.is_answered = output.finished

    def excuse(self, in_float16: bool) -> str | None:
        """Its error, if that is the model's own or the user's, and not the engine's."""
        if not (self._error and self.faults):
            return None
        fault, _ = self.faults[-1]
        may_overflow = fault.diagnosis.is_overflow if fault.diagnosis else in_float16
        return self._error if may_overflow or not fault.model_at_fault else None

    def answer(self) -> Answer:
        if self._error or self.faults:  # a retry only hides the fault
            return Answer(failure=self._error or self.faults[-1][1])
        logprobs, best = zip(*self._rows, strict=True) if self._rows else ((), ())
        return Answer(tuple(self.output_token_ids), logprobs, best)


@dataclass
class _Job:
    check: Check[Any]
    done: Callable[[Any], None]
    """It gets None if the check ends with the client's `excuse`."""


class Client:
    """Of its own scheduler. It runs one check at a time."""

    def __init__(self, scheduler: Scheduler, suspect: Request | None = None) -> None:
        self._scheduler, self._cache = scheduler, scheduler.kv_cache_manager
        self._suspect = suspect
        self._in_float16 = scheduler.vllm_config.model_config.dtype == torch.float16
        self._job: _Job | None = None
        self._hashes: set[Any] = set()
        self._cached_by_users: set[int] = set()
        self.is_new = False
        """No step has been scheduled since it added its requests."""
        self.requests: dict[str, AuditRequest] = {}
        self.without: Feature | None = None
        self.is_sample = False
        """Then its drafts would count in vLLM's rate of acceptance, and tracing its
        faults would slow other requests."""
        self.excuse: str | None = None
        self.last_fault: Fault | None = None

    @property
    def is_busy(self) -> bool:
        return self._job is not None

    def start(
        self, check: Check[Any], done: Callable[[Any], None], is_sample: bool = False
    ) -> None:
        self._job, self.is_sample, self.excuse = _Job(check, done), is_sample, None
        self._scheduler.audit_clients.append(self)
        self._advance(self._job, None)

    def cancel(self, excuse: str) -> None:
        """Stops it, and tells whoever waits for a suspect's verdict."""
        job = self._job
        self.stop()
        if job and self._suspect:
            self.excuse = excuse
            job.done(None)

    def stop(self) -> None:
        requests, self.requests = self.requests, {}
        self._scheduler.finish_requests(list(requests), RequestStatus.FINISHED_ABORTED)
        self._hashes.update(*(request.block_hashes for request in requests.values()))
        evict_cached(self._cache, self._hashes, spare=self._cached_by_users)
        self._hashes, self._cached_by_users = set(), set()
        if self._job:
            self._scheduler.audit_clients.remove(self)
        self._job = self.without = None

    def take(self, outputs: EngineCoreOutputs) -> None:
        packed = getattr(outputs, "packed_logprobs", None)  # since vLLM 0.36
        for index, output in enumerate(outputs.outputs):
            if request := self.requests.get(output.request_id):
                sampled = getattr(output, "new_logprobs", None)
                if packed:
                    sampled = packed.slice_request(index)
                request.take(output, sampled)
        requests = self.requests.values()
        if not ((job := self._job) and all(r.is_answered for r in requests)):
            return
        excuses = (request.excuse(self._in_float16) for request in requests)
        if excuse := next(filter(None, excuses), None):
            self.stop()
            self.excuse = excuse
            job.done(None)
        else:
            self._advance(job, [request.answer() for request in requests])

    def _advance(self, job: _Job, answers: Any) -> None:
        for request in self.requests.values():
            self._hashes.update(request.block_hashes)
            if request.faults:
                self.last_fault = request.faults[-1][0]
        try:
            asks = job.check.send(answers)
        except StopIteration as end:
            self.stop()
            job.done(end.value)
            return
        self.requests, self.is_new = {}, True
        reads_cache, is_traced = self.without is not Feature.CACHE, not self.is_sample
        hasher, suspect = self._scheduler.audit_hasher, self._suspect
        for ask in asks:
            request = AuditRequest(ask, reads_cache, hasher, is_traced, suspect)
            unseen = set(request.block_hashes) - self._hashes
            self._cached_by_users |= cached_ids(self._cache, unseen)
            self.requests[request.request_id] = request
            self._scheduler.add_request(request)
            if suspect and request in (queue := self._scheduler.waiting):
                queue.remove_request(request)  # its suspect has queued already
                queue.prepend_request(request)


def make_room_for_clients(scheduler: Scheduler) -> None:
    mix_into(scheduler, _HidingRequests).audit_clients = []

    @patch(scheduler.kv_cache_manager, "record_prefix_cache_stats")
    def count_only_clients(stock: Stock, request: Request, *args: Any) -> None:
        if not isinstance(request, AuditRequest):
            stock(request, *args)


class _HidingRequests(Mixin):
    audit_clients: list[Client]
    """Those that are busy."""
    audit_hasher: Any
    _num_preempted_reqs: int

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self.audit_clients:
            self.guards.call(SchedulerPart.before_own_step)
        for client in self.audit_clients:
            client.is_new = False
            if client.is_sample or client.without is Feature.DRAFTS:
                for request in client.requests.values():
                    request.spec_token_ids = []
        return super().schedule(*args, **kwargs)

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().update_from_output(*args, **kwargs)
        if (ours := outputs.pop(_CLIENT, None)) is not None:
            if stats := ours.scheduler_stats:
                outputs.setdefault(0, EngineCoreOutputs()).scheduler_stats = stats
            self.guards.call(SchedulerPart.take_own_outputs, ours)
        return outputs

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)
        if stats is None or not self.audit_clients:
            return stats
        for request in (r for c in self.audit_clients for r in c.requests.values()):
            if request.status == RequestStatus.RUNNING:
                stats.num_running_reqs -= 1
            elif not request.is_finished():
                stats.num_waiting_reqs -= 1
        return stats

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        before = self._num_preempted_reqs
        result = super()._preempt_request(request, *args, **kwargs)
        if isinstance(request, OwnRequest):
            self._num_preempted_reqs = before
        return result

    def finish_requests(self, request_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if request_ids is None:  # all of them, whose clients vLLM then tells
            self._cancel_audits("Every request was ended.")
        return super().finish_requests(request_ids, *args, **kwargs)

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        if not reset_running_requests:  # it would fail while ours hold blocks
            self._cancel_audits("The prefix cache was reset.")
        return super().reset_prefix_cache(reset_running_requests, *args, **kwargs)

    def _cancel_audits(self, excuse: str) -> None:
        for client in list(self.audit_clients):
            client.cancel(excuse)
