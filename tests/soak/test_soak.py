"""A server under a long mixed load, and one that loses a process."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.soak.run import soak
from tests.support.models import random_prompt
from tests.support.server import Server

pytestmark = pytest.mark.full


def test_2000_mixed_requests_from_32_clients(checkpoints):
    figures = soak(checkpoints.tiny("qwen3"), 2000, 32, seed=0)
    assert figures["faults"] > 100
    assert figures["recomputations"] > 50


@pytest.mark.parametrize(
    ("victim", "flags"), [("EngineCore", ()), ("Worker_TP1", ("-tp", 2))]
)
def test_a_killed_worker_gives_errors_and_a_prompt_exit(checkpoints, victim, flags):
    def client(seed):
        stream = seed % 2 == 0
        with pytest.raises(openai.APIError) as error:
            list(
                server.request(
                    random_prompt(9, seed), 1000, ignore_eos=True, stream=stream
                )
            )
        return error.value

    with (
        Server(checkpoints.tiny("qwen3"), *flags) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        children = psutil.Process(server.process.pid).children(recursive=True)
        (process,) = (p for p in children if victim in " ".join(p.cmdline()))
        clients = [pool.submit(client, seed) for seed in range(8)]
        while server.metric("vllm:num_requests_running") < 8:
            time.sleep(0.02)
        process.kill()
        errors = [each.result(timeout=30) for each in clients]
        # Each was told, and not merely cut off.
        assert not any(isinstance(e, openai.APIConnectionError) for e in errors), errors
        server.process.wait(30)
        assert server.process.poll() is not None
        _, alive = psutil.wait_procs(children, timeout=15)
        assert all(p.status() == psutil.STATUS_ZOMBIE for p in alive)
