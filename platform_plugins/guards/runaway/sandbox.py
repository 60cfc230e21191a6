"""Runs native code that cannot be interrupted in a fork, which can be killed."""

import mmap
import os
import signal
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
_HUNG_SECONDS = 120.0


class TooCostly(Exception):
    """Its message completes a sentence about the work."""


def run_bounded(work: Callable[[], str]) -> str:
    """What `work` returns. It must call `beat` at least once a second."""
    answer = mmap.mmap(-1, 4096)
    ceiling, started = _own_bytes(psutil.Process()) + MAX_BYTES, time.monotonic()
    if (pid := os.fork()) == 0:
        _work_and_exit(work, answer)
    child, objection = psutil.Process(pid), None
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        with suppress(psutil.ZombieProcess):
            elapsed = time.monotonic() - started
            seconds = min(elapsed, sum(child.cpu_times()[:2]))
            if _own_bytes(child) > ceiling:
                objection = f"takes more than {MAX_BYTES >> 20} MiB"
            elif seconds > MAX_SECONDS or elapsed > _HUNG_SECONDS:
                objection = f"takes more than {MAX_SECONDS:.0f} s to compile"
        if objection:
            child.kill()
        time.sleep(0.005)
    code = os.waitstatus_to_exitcode(ended[1])
    if code == -signal.SIGPROF:
        objection = (
            f"would stall other requests for more than {MAX_STALL_SECONDS:.0f} s"
        )
    if objection or code:
        raise TooCostly(objection or f"crashes its library (status {code})")
    return answer[:].rstrip(b"\0").decode(errors="replace")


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
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        beat()
        answer.write(work().encode(errors="replace")[: len(answer)])
        status = 0
    except BaseException:  # noqa: BLE001 - the parent reports the status
        os.write(2, traceback.format_exc().encode())  # a lock could be held for ever
    finally:
        os._exit(status)


def _own_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))
