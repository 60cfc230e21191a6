"""Holds a request's output back for a guard, and sends the guards' errors."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import Request, RequestStatus

_FAILED = (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)


class _Item(NamedTuple):
    output: EngineCoreOutput
    logprobs: LogprobsLists | None = None
    """Since vLLM 0.36, they travel in one array for the whole batch."""


@dataclass
class _Backlog:
    request: Request
    items: list[_Item] = field(default_factory=list)
    has_ended: bool = False
    """A batch says so apart from its outputs, and a front end then takes no more."""


class Outbox:
    def __init__(self) -> None:
        self._held: dict[str, _Backlog] = {}
        self._released: list[_Backlog] = []

    @property
    def is_due(self) -> bool:
        """Whether something waits for the next step to carry it."""
        return bool(self._released)

    def hold(self, request: Request) -> None:
        """From the step that is being read, until `release` or `end_with`."""
        self._held.setdefault(request.request_id, _Backlog(request))

    def release(self, request: Request) -> None:
        if backlog := self._held.pop(request.request_id, None):
            self._released.append(backlog)

    def end_with(self, request: Request, error: EngineCoreOutput) -> None:
        """In place of all that is held."""
        self.hold(request)
        self._held[request.request_id].items = [_Item(error)]
        self.release(request)

    def sort(self, batches: dict[int, EngineCoreOutputs]) -> None:
        """Changes a step's batches, of which each front end has one."""
        if self._held:
            for batch in batches.values():
                self._take_held(batch)
            self._release_failed()
        while self._released:
            backlog = self._released.pop()  # the last first, since each goes in front
            request = backlog.request
            batch = batches.setdefault(request.client_index, EngineCoreOutputs())
            _pack(batch, backlog.items + _unpack(batch))
            if backlog.has_ended:
                ended = batch.finished_requests or set()
                batch.finished_requests = ended | {request.request_id}

    def _take_held(self, batch: EngineCoreOutputs) -> None:
        for name in self._held.keys() & (batch.finished_requests or ()):
            batch.finished_requests.remove(name)
            self._held[name].has_ended = True
        if not any(output.request_id in self._held for output in batch.outputs):
            return
        others: list[_Item] = []
        for item in _unpack(batch):
            backlog = self._held.get(item.output.request_id)
            (backlog.items if backlog else others).append(item)
        _pack(batch, others)

    def _release_failed(self) -> None:
        """No guard hears of a request that vLLM aborts or fails."""
        for backlog in list(self._held.values()):
            if backlog.request.status in _FAILED:
                backlog.items = [i for i in backlog.items if i.output.finished]
                self.release(backlog.request)


def _unpack(batch: EngineCoreOutputs) -> list[_Item]:
    if (packed := getattr(batch, "packed_logprobs", None)) is None:
        return [_Item(output) for output in batch.outputs]
    return [_Item(o, packed.slice_request(i)) for i, o in enumerate(batch.outputs)]


def _pack(batch: EngineCoreOutputs, items: list[_Item]) -> None:
    batch.outputs = [item.output for item in items]
    parts = [item.logprobs for item in items if item.logprobs is not None]
    if not hasattr(batch, "packed_logprobs"):
        return
    if not parts:
        batch.packed_logprobs = None
        return
    # Each step has as many columns as the most that any of its requests wanted.
    width = max(part.logprobs.shape[1] for part in parts)

    def joined(arrays: list[np.ndarray]) -> np.ndarray:
        padded = (np.pad(a, [(0, 0), (0, width - a.shape[1])], "edge") for a in arrays)
        return np.concatenate(list(padded))

    counts = [len(item.logprobs.logprobs) if item.logprobs else 0 for item in items]
    batch.packed_logprobs = LogprobsLists(
        joined([part.logprob_token_ids for part in parts]),
        joined([part.logprobs for part in parts]),
        np.concatenate([part.sampled_token_ranks for part in parts]),
        list(accumulate(counts[:-1], initial=0)),
    )
