"""ACL graphs: a card's graphs, with tasks whose arguments change after the launch.

A replay stops at an external event, and goes on when another stream records it.
"""

import itertools
from collections import deque
from functools import partial

import torch
import torch_npu

from tests.support.cards import graphs
from tests.support.cards.counting import counts
from tests.support.npu import counts as launches
from tests.support.npu import hccl, strictness
from tests.support.npu.operators import require

_launched = deque()
"""The kernels of replays, from the first that waits for an event."""


class NPUGraph(graphs.Graph):
    def capture_begin(self, pool=None, **options):
        super().capture_begin(pool, **options)
        strictness.is_capturing = True

    def capture_end(self):
        strictness.is_capturing = False
        super().capture_end()

    def replay(self):
        require(not _launched, "an earlier replay still waits for its event")
        counts["replays"] += 1
        launches["replays"] += 1
        _launched.extend(self.kernels)
        _run_launched()

    def reset(self):
        self.kernels = []


@torch.inference_mode()
def _run_launched():
    while _launched and getattr(_launched[0], "is_ready", True):
        _launched.popleft()()


class ExternalEvent:
    is_ready = False

    def wait(self, stream):
        graphs.capturing().kernels.append(self)

    def reset(self, stream):
        graphs.capturing().kernels.append(partial(setattr, self, "is_ready", False))

    def record(self, stream):
        self.is_ready = True
        _run_launched()

    def __call__(self):
        """The wait, which is over."""


class TaskGroups:
    """What is launched in a group is one task of the graph, and can be replaced."""

    def begin(self, stream):
        self._first = len(graphs.capturing().kernels)

    def end(self, stream):
        kernels, task = graphs.capturing().kernels, Task()
        task.kernels, kernels[self._first :] = kernels[self._first :], [task]
        return task

    def begin_update(self, stream, task):
        self._task, self._update = task, graphs.Graph()
        self._update.record(is_running=False)

    def end_update(self, stream):
        self._update.stop_recording()
        self._task.kernels = self._update.kernels


class Task:
    def __call__(self):
        for kernel in self.kernels:
            kernel()


class _Queued(torch._C._distributed_c10d.Work):
    def wait(self, timeout=None):
        return True


def _capturable(collective):
    launch = graphs.launching(collective)
    return lambda *args, **kwargs: launch(*args, **kwargs) or _Queued()


def install():
    npu, groups = torch_npu.npu, TaskGroups()
    npu.NPUGraph, npu.graph, npu.ExternalEvent = NPUGraph, graphs.graph, ExternalEvent
    npu.graph_pool_handle = itertools.count(1).__next__
    npu.is_current_stream_capturing = lambda: strictness.is_capturing
    npu.graph_task_group_begin, npu.graph_task_group_end = groups.begin, groups.end
    npu.graph_task_update_begin = groups.begin_update
    npu.graph_task_update_end = groups.end_update
    graphs.capture_triton()
    for name in ("allreduce", "allgather", "all_gather_single", "_allgather_base"):
        setattr(hccl.Hccl, name, _capturable(getattr(hccl.Hccl, name)))
