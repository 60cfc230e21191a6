"""A worker extension that times the guards' own code inside a running engine.

Two servers differ by far more than 1% on a shared machine, so their rates cannot show
so small a cost. The timers' own time counts against the guards.
"""

import functools
import inspect
import time


class GuardTimer:
    def guard_seconds(self):
        """The time in the guards since the last call."""
        if not hasattr(self, "_guard_clock"):
            self._guard_clock = _Clock()
            _time_the_mixins(self._guard_clock)
        seconds, self._guard_clock.seconds = self._guard_clock.seconds, 0.0
        return str(seconds)


class _Clock:
    def __init__(self):
        self.seconds, self._running, self._since = 0.0, False, 0.0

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
            self.seconds += now - self._since
        self._running, self._since = running, now
        return before


def _time_the_mixins(clock):
    """The clock runs in our classes' methods, and stops in those they override."""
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
        for cls in ours + theirs:
            for name in overridden.intersection(_methods(cls)):
                timed[cls, name] = cls in ours
    for (cls, name), running in timed.items():
        clock.wrap(cls, name, running)


def _methods(cls):
    return [name for name, value in vars(cls).items() if inspect.isfunction(value)]
