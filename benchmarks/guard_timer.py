"""A worker extension that times the guards' own code inside a running engine.

Two servers differ by far more than 1% on a shared machine, so their rates cannot show
so small a cost. What a timer adds to an empty method is left out.
"""

import functools
import inspect
import itertools
import time

import numpy as np


class GuardTimer:
    def guard_seconds(self):
        """The time in the guards since the last call."""
        if not hasattr(self, "_guard_clock"):
            self._guard_clock = _Clock(_seconds_of_an_empty_span())
            _time_the_mixins(self._guard_clock)
        return str(self._guard_clock.take_seconds())

    def audit_seconds(self):
        """What the audit's own requests have added to the steps since the last call."""
        if not hasattr(self, "_timed_steps"):
            self._timed_steps = _time_the_steps(self)
        steps, self._timed_steps[:] = list(self._timed_steps), []
        return str(_added_by_the_audit(np.array(steps)) if steps else 0.0)


def _time_the_steps(worker):
    """Each has its seconds, the audit's tokens, and clients' requests and tokens."""
    from platform_plugins.guards.audit.requests import PREFIX

    steps, execute, sample = [], worker.execute_model, worker.sample_tokens

    def execute_model(step, *args, **kwargs):
        tokens = step.num_scheduled_tokens
        theirs = [n for name, n in tokens.items() if not name.startswith(PREFIX)]
        ours = step.total_num_scheduled_tokens - sum(theirs)
        steps.append([0.0, ours, len(theirs), sum(theirs)])
        return timed(execute, step, *args, **kwargs)

    def timed(method, *args, **kwargs):
        started = time.perf_counter()
        result = method(*args, **kwargs)
        steps[-1][0] += time.perf_counter() - started
        return result

    worker.execute_model = execute_model
    worker.sample_tokens = functools.partial(timed, sample)
    return steps


def _added_by_the_audit(steps):
    """Its steps' time, less what the other steps take for as much of clients' work."""
    seconds, ours, requests, tokens = steps.T
    work = np.stack([requests > 0, requests, tokens], axis=1)
    prices, *_ = np.linalg.lstsq(work[ours == 0], seconds[ours == 0])
    return (seconds - work @ prices)[ours > 0].sum()


class _Clock:
    def __init__(self, seconds_of_an_empty_span=0.0):
        self._overhead = seconds_of_an_empty_span
        self._seconds, self._running, self._since = 0.0, False, 0.0

    def take_seconds(self):
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def wrap(self, cls, name, running):
        method = vars(cls)[name]

        @functools.wraps(method)
        def timed(*args, **kwargs):
            before = self._switch(running)
            try:
                return method(*args, **kwargs)
            finally:
                self._switch(before)

        setattr(cls, name, timed)

    def _switch(self, running):
        now, before = time.perf_counter(), self._running
        if before:
            self._seconds += now - self._since - self._overhead
        self._running, self._since = running, now
        return before


def _seconds_of_an_empty_span(calls=10_000):
    class Idle:
        def method(self):
            pass

    clock, idle = _Clock(), Idle()
    clock.wrap(Idle, "method", running=True)
    for _ in range(calls):
        idle.method()
    return clock.take_seconds() / calls


def _time_the_mixins(clock):
    """The clock runs in our classes' methods, and stops in those they override."""
    from vllm.v1.worker.gpu.sample.states import SamplingStates

    from platform_plugins.engine.guarding.scheduler import GuardedScheduler
    from platform_plugins.engine.guarding.worker import GuardedRunner, GuardedWorker
    from platform_plugins.guards.audit.requests import _HidingRequests
    from platform_plugins.guards.audit.worker import _ScoringOnlyWantedRows
    from platform_plugins.guards.sentinel.sampler import WatchedGrammar, WatchedSampler

    mixins = (GuardedScheduler, GuardedRunner, GuardedWorker)
    mixins += (WatchedSampler, WatchedGrammar, _HidingRequests, _ScoringOnlyWantedRows)
    timed = {}
    for mixed in (cls for mixin in mixins for cls in mixin.__subclasses__()):
        ours = [c for c in mixed.__mro__ if c.__module__.startswith("platform_plugins")]
        theirs = [c for c in mixed.__mro__ if c not in (*ours, mixed, object)]
        overridden = set.intersection(
            *({n for c in side for n in _methods(c)} for side in (ours, theirs))
        )
        for name, side in itertools.product(overridden, (ours, theirs)):
            outermost = next(cls for cls in side if name in _methods(cls))
            timed[outermost, name] = side is ours
    # vLLM's sampler would call this itself.
    timed[SamplingStates, "apply_top_k_top_p"] = False
    for (cls, name), running in timed.items():
        clock.wrap(cls, name, running)


def _methods(cls):
    return [name for name, value in vars(cls).items() if inspect.isfunction(value)]
