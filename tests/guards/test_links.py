"""The audit's known sums, under tensor parallel."""

import pytest

from tests.support.machines import SMALL, full
from tests.support.models import random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import Server, startup_error

LINKS = ("--worker-extension-cls", "tests.support.wrong_links.WrongLinks")
FLAGS = (*LINKS, *SMALL, "--dtype=float16", "--tensor-parallel-size=2")


def answer(model, wrong, *flags):
    with Server(model, *FLAGS, *flags, env={"WRONG": wrong}) as server:
        return server.complete(random_prompt(60, seed=0), logprobs=0), server.log


@full
def test_no_other_guard_sees_a_wrong_sum(checkpoints):
    choice, _ = answer(model := checkpoints.tiny("qwen3"), "custom", "--no-audit")
    with pytest.raises(AssertionError):
        assert_greedy(model, choice, "float16")


@pytest.mark.each_release
def test_a_wrong_kernel_gives_way_to_the_plain_one(checkpoints):
    choice, log = answer(model := checkpoints.tiny("qwen3"), "custom")
    assert "right without vLLM's custom all-reduce" in log
    assert_greedy(model, choice, "float16")


@full
def test_a_right_one_stays(checkpoints):
    _, log = answer(checkpoints.tiny("qwen3"), "none")
    assert "passes the all-reduce" in log
    assert "serves without" not in log


@full
def test_wrong_links_are_refused_by_name(checkpoints):
    log = startup_error(checkpoints.tiny("qwen3"), *FLAGS, env={"WRONG": "every"})
    assert "So does the plain one, over gloo" in log.splitlines()[-1]
