"""Leaves to other programs the cores that they keep busy.

OpenMP's threads spin until the last of them arrives, hundreds of times a step. So one
thread that shares its core holds up all, and fewer threads are then much faster.
"""

import math
import multiprocessing
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from platform_plugins.log import get_logger

logger = get_logger(__name__)

_SECONDS_BETWEEN_READINGS = 0.5
# A busy program gets only half of a core that it shares with one of our threads.
_SHARE_THAT_TAKES_A_CORE = 0.4
_SHARE_WHILE_SERVING = 0.9
# Less is a thread's last spin before an idle spell, which costs no request.
_SECONDS_OF_WAITING_THAT_COUNT = 0.1


@dataclass(frozen=True)
class _Reading:
    """In seconds, each since its own beginning."""

    clock: float
    others_ran: float
    we_ran: float
    we_waited: float
    """For a core, while ready to run."""


class Threads:
    """Sets torch's number of threads, up to the number that it has now."""

    def __init__(self) -> None:
        self._most = torch.get_num_threads()
        self._has_given_way = False
        self._cpus = psutil.Process().cpu_affinity()
        self._server = [psutil.Process()]
        # The API server's work is part of serving.
        if parent := multiprocessing.parent_process():
            self._server.append(psutil.Process(parent.pid))
        self._last = self._read()

    def adjust(self) -> bool:
        """Returns whether the number has changed."""
        if time.monotonic() - self._last.clock < _SECONDS_BETWEEN_READINGS:
            return False
        before, now = self._last, self._read()
        self._last, threads = now, torch.get_num_threads()
        seconds = now.clock - before.clock
        load = (now.others_ran - before.others_ran) / seconds
        ran, waited = now.we_ran - before.we_ran, now.we_waited - before.we_waited
        was_idle = ran + waited < _SHARE_WHILE_SERVING * threads * seconds
        if was_idle and _whole_cores(load):  # they may have ended long ago
            load = min(load, _others_running_now())
        free = len(self._cpus) - _whole_cores(load)
        # A container's weight can win it its cores on a machine that has none free.
        was_held_up = ran > 0 and waited > _SECONDS_OF_WAITING_THAT_COUNT
        waiting = threads * waited / (ran + waited) if was_held_up else 0
        wanted = max(1, min(self._most, free), threads - _whole_cores(waiting))
        if wanted == threads:
            return False
        if not self._has_given_way:
            logger.info("Other programs keep cores busy, so threads give way to them.")
        self._has_given_way = True
        logger.debug("Others use %.1f cores: computing on %d threads.", load, wanted)
        torch.set_num_threads(wanted)
        return True

    def _read(self) -> _Reading:
        times = psutil.cpu_times(percpu=True)
        # A container's /proc may list only its own CPUs, under other numbers.
        allowed = [times[cpu] for cpu in self._cpus if cpu < len(times)]
        all_ran = sum(cpu.user + cpu.system for cpu in allowed)
        own = [process.cpu_times() for process in self._server if process.is_running()]
        server_ran = sum(used.user + used.system for used in own)
        ran = waited = 0.0
        for thread in Path("/proc/self/task").glob("*/schedstat"):
            with suppress(OSError):  # it has just ended
                running, waiting, _ = map(int, thread.read_text().split())
                ran, waited = ran + running / 1e9, waited + waiting / 1e9
        return _Reading(time.monotonic(), all_ran - server_ran, ran, waited)


def _others_running_now() -> int:
    """The fewest in a few looks, since the request's sender may still be running."""
    counts = []
    for _ in range(3):
        time.sleep(0.002)
        running, _ = Path("/proc/loadavg").read_text().split()[3].split("/")
        counts.append(int(running) - 1)
    return min(counts)


def _whole_cores(load: float) -> int:
    return math.floor(load + 1 - _SHARE_THAT_TAKES_A_CORE)
