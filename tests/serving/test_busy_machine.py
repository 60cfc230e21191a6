"""Beside another busy program, the CPU's default threads are as fast as fewer."""

import os
import statistics
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager

import pytest

from tests.support.machines import full
from tests.support.models import SMOLLM2
from tests.support.server import PROBE, Server

pytestmark = [full, pytest.mark.alone]


@pytest.fixture
def two_cores():
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("it needs two cores")
    os.sched_setaffinity(0, sorted(allowed)[:2])
    yield
    os.sched_setaffinity(0, allowed)


@contextmanager
def a_busy_program():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def seconds_for_an_answer(server):
    def once():
        started = time.monotonic()
        server.complete("Once upon a time", 32, ignore_eos=True)
        return time.monotonic() - started

    return statistics.median(once() for _ in range(9))


def test_threads_give_way_and_come_back(two_cores):
    one_thread = {"OMP_NUM_THREADS": "1"}
    with Server(SMOLLM2, env=one_thread, fresh=True) as server, a_busy_program():
        single = seconds_for_an_answer(server)
    with Server(SMOLLM2, *PROBE, fresh=True) as server:
        with a_busy_program():
            beside = seconds_for_an_answer(server)
        print(f"{beside:.2f} s by default, and {single:.2f} s on one thread")
        assert beside < 1.5 * single
        seconds_for_an_answer(server)
        assert server.probe("threads") == [2]


def test_what_others_do_while_it_is_idle_takes_no_thread(two_cores):
    with Server(SMOLLM2, *PROBE, fresh=True) as server:
        for _ in range(5):
            server.complete("Once upon a time " * 60, 1, cache_salt=uuid.uuid4().hex)
            with a_busy_program(), a_busy_program():
                time.sleep(1)
        assert "give way" not in server.log

        with a_busy_program():
            seconds_for_an_answer(server)
            assert server.probe("threads") == [1]
            time.sleep(1)
        server.complete("Once upon a time", 1)
        assert server.probe("threads") == [2]
