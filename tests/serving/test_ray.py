"""Two workers through Ray, as on two machines."""

import pytest

from tests.support.models import TRAP_TOKEN, random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import Server


@pytest.mark.full
def test_two_workers_answer_and_cure_an_overflow(checkpoints):
    flags = ("-tp", 2, "--distributed-executor-backend", "ray", "--dtype", "float16")
    prompt = random_prompt(30, seed=0)
    with Server(checkpoints.trapped(), *flags, fresh=True) as server:
        for each in (prompt, [*prompt, TRAP_TOKEN]):
            assert_greedy(server.model, server.complete(each, logprobs=0), "float16")
        assert server.metric("vllm:guard_headroom_rescales_total", cause="request") > 0
        assert "RayWorker" in server.log
