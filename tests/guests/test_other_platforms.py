"""The guards beside a platform plugin that knows nothing of ours, and a new guard."""

import openai
import pytest

from tests.support import overflows
from tests.support.commands import fake_distribution
from tests.support.layers import assert_all_agree, compare_layers
from tests.support.machines import full
from tests.support.models import random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import PROBE, Server, startup_error

PROMPT = random_prompt(5, seed=2)
PLATFORM = """
from vllm.platforms.cuda import CudaPlatform

class OtherPlatform(CudaPlatform):
    pass
"""


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """It claims a simulated T4."""
    site = tmp_path_factory.mktemp("other")
    entry = "[vllm.platform_plugins]\nother = other:detect\n"
    fake_distribution(site, "other", "1", entry)
    (site / "other.py").write_text("def detect(): return 'its_platform.OtherPlatform'")
    (site / "its_platform.py").write_text(PLATFORM)
    return {"card": "t4", "site": site}


@pytest.fixture
def model(checkpoints):
    return overflows.overflowing(checkpoints, "qwen3", overflows.values)


@full
def test_an_overflow_is_cured_and_a_nan_recovered(model, other):
    with Server(model, "--dtype=float16", *PROBE, **other) as server:
        assert "Serving on OtherPlatform, as its guest" in server.log
        assert server.metric("vllm:guard_enabled") == 5
        assert_all_agree(compare_layers(server, "A few words."))
        server.probe("corrupt_cache", skip=1)
        assert_greedy(model, server.complete(PROMPT, 3, logprobs=0), "float16")
        assert server.metric("vllm:guard_recomputations_total") == 1
        assert (
            server.post("/v1/completions", prompt="a", top_k=2**64).status_code == 400
        )


@full
def test_observing_leaves_the_garbage(model, other):
    with Server(model, "--dtype=float16", "--guards", "observe", **other) as server:
        assert "Headroom would rescale" in server.log
        assert server.complete(PROMPT, 3).text == "!!!"
        assert server.metric("vllm:guard_flagged_tokens_total") == 3


@full
def test_an_option_that_needs_our_platform_is_an_error(model, other):
    log = startup_error(model, "--fp32-reduce=logits", **other)
    assert "logits cannot be honoured on OtherPlatform" in log


@full
def test_only_the_guards_that_need_vllms_scheduler_go_off_without_it(model, tmp_path):
    (tmp_path / "wrapping.py").write_text(
        "from vllm.v1.core.sched.async_scheduler import AsyncScheduler\n"
        "class Wrapping:\n"
        "    def __new__(cls, *args, **kwargs): return AsyncScheduler(*args, **kwargs)"
    )
    flags = (
        "--dtype=float16",
        "--scheduler-cls=wrapping.Wrapping",
        "--async-scheduling",
    )
    with Server(model, *flags, env={"PYTHONPATH": str(tmp_path)}) as server:
        assert "headroom on, sentinel off (Wrapping does not extend" in server.log
        assert server.metric("vllm:guard_enabled", guard="sentinel") == 0
        assert_greedy(model, server.complete(PROMPT, logprobs=0), "float16")


def test_a_new_guard_is_one_file_and_one_line(checkpoints, tmp_path):
    entry = "[vllm.general_plugins]\ntoy = tests.guests.toy_guard:register\n"
    fake_distribution(tmp_path, "toy", "1", entry)
    env = {"PYTHONPATH": str(tmp_path)}
    with Server(checkpoints.tiny("qwen3"), env=env) as server:
        assert ", toy on" in server.log
        assert server.complete([1, 2]).token_ids
        for options, refusal in (([[1], 13], "length"), ([[1, 13]], "token")):
            with pytest.raises(openai.BadRequestError, match=f"unlucky {refusal}"):
                server.complete(*options)
        assert server.metric("vllm:guard_enabled", guard="toy") == 1
        assert server.metric("vllm:guard_toy_layers_total") == 2
