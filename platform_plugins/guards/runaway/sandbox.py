"""Runs native code that cannot be interrupted in a fork, which can be killed."""

import mmap
import os
import signal
import stat
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

import psutil

T = TypeVar("T")

# Seconds are the CPU's, so that a busy machine refuses nothing more.
MAX_STALL_SECONDS = 1.0
MAX_SECONDS = 10.0
MAX_BYTES = 512 << 20
_HUNG_SECONDS = 120


class TooCostly(Exception):
    """Its message completes a sentence about the work."""


class Killed(Exception):
    """The fork was killed by someone else, which may be the work's fault or not."""


def run_bounded(work: Callable[[], str]) -> str:
    """What `work` returns. It must call `beat` at least once a second.

    An `OSError` means that the machine could not run it, which says nothing of it.
    """
    answer = mmap.mmap(-1, 4096)
    ceiling = _own_bytes(psutil.Process()) + MAX_BYTES
    if (pid := os.fork()) == 0:
        _work_and_exit(work, answer)
    try:
        code = _wait_within_bounds(pid, ceiling)
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise
    if code == -signal.SIGPROF:
        raise TooCostly(
            f"would stall other requests for more than {MAX_STALL_SECONDS:.0f} s"
        )
    if code == -signal.SIGKILL:
        raise Killed
    if code < 0:
        raise TooCostly(f"crashes its library (status {code})")
    if code > 0:
        raise ChildProcessError("the trial failed, and its traceback is in the log")
    return answer[:].rstrip(b"\0").decode(errors="replace")


def _wait_within_bounds(pid: int, ceiling: int) -> int:
    child, started = psutil.Process(pid), time.monotonic()
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        elapsed = time.monotonic() - started
        with suppress(psutil.ZombieProcess):
            if _own_bytes(child) > ceiling:
                raise TooCostly(f"takes more than {MAX_BYTES >> 20} MiB")
            if min(elapsed, sum(child.cpu_times()[:2])) > MAX_SECONDS:
                raise TooCostly(f"takes more than {MAX_SECONDS:.0f} s to compile")
        if elapsed > _HUNG_SECONDS:  # on a lock that another thread held at the fork
            raise TimeoutError("the trial hangs, and does no work")
        time.sleep(0.005)
    return os.waitstatus_to_exitcode(ended[1])


def beat() -> None:
    signal.setitimer(signal.ITIMER_PROF, MAX_STALL_SECONDS)


def in_background(work: Callable[[], T]) -> T:
    """For work that stalls nobody for as long as it lets other threads run."""
    future = ThreadPoolExecutor(1).submit(work)
    while not wait([future], timeout=0.02).done:
        beat()
    return future.result()


def _work_and_exit(work: Callable[[], str], answer: mmap.mmap) -> None:
    status = 1
    try:
        # If the server is killed, this must neither hold its port nor run for ever.
        _close_sockets()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(2 * _HUNG_SECONDS)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        beat()
        answer.write(work().encode(errors="replace")[: len(answer)])
        status = 0
    except BaseException:  # noqa: BLE001 - the parent reports the status
        os.write(2, traceback.format_exc().encode())  # a lock could be held for ever
    finally:
        os._exit(status)


def _close_sockets() -> None:
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # the listing's own is closed by now
            if descriptor > 2 and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                os.close(descriptor)


def _own_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
