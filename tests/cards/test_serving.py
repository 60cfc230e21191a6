"""A small model through vLLM's GPU runner and Triton kernels, on simulated cards."""

import pytest

from tests.support.models import TRAP_TOKEN, random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import Server

OURS = ("--attention-backend", "TRITON_PAGED")
PROMPTS = [random_prompt(70, seed=1), random_prompt(5, seed=2)]


@pytest.mark.full
def test_our_backend_and_the_guards_on_a_t4(checkpoints):
    with Server(
        checkpoints.trapped(), *OURS, "--dtype", "float16", card="t4"
    ) as server:
        assert "TRITON_PAGED matches its reference" in server.log
        assert_greedy(server.model, server.complete([5, TRAP_TOKEN], 1), "float16")
        assert "Headroom is widened" in server.log
        for choice in server.complete_together(PROMPTS, 3, logprobs=0):
            assert_greedy(server.model, choice, "float16")


@pytest.mark.full
@pytest.mark.parametrize(
    ("card", "architecture", "dtype"),
    [("h100", "gemma2", "bfloat16"), ("rx7900", "qwen2", "float16")],
)
def test_our_backend_matches_transformers(checkpoints, card, architecture, dtype):
    with Server(
        checkpoints.tiny(architecture), *OURS, "--dtype", dtype, card=card
    ) as server:
        for choice in server.complete_together(PROMPTS, 3, logprobs=0):
            assert_greedy(server.model, choice, dtype)
