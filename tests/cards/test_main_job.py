"""`vllm serve` with every default on, the audit included, on the CPU and on cards."""

import re

import pytest

from tests.support import overflows
from tests.support.machines import full, on
from tests.support.models import SMOLLM2, random_prompt
from tests.support.oracle import assert_greedy
from tests.support.quantize import Scheme, write_quantized
from tests.support.server import Server

PROMPTS = [random_prompt(70, seed=1), random_prompt(5, seed=2)]
CARDS = ["t4", "rtx3090", "h100", "rx7900", "rx6800"]


def check(server, reference, dtype, prompts=PROMPTS):
    assert "The audit passes" in server.log
    assert "engine again" not in server.log
    for choice in server.complete_together(prompts, 3, logprobs=0, ignore_eos=True):
        assert_greedy(reference, choice, dtype)
    assert server.metric("vllm:guard_enabled") == 6


@full
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.timeout(1500)
def test_smollm2(card):
    """tests/serving/test_real_models.py has it on the CPU."""
    # The interpreter takes seconds for each token of its 30 layers.
    sizes = ("--max-num-seqs=1", "--max-num-batched-tokens=32", "--max-model-len=64")
    with Server(SMOLLM2, *sizes, card=card, audit=True) as server:
        dtype = re.search(r"dtype=torch\.(\w+)", server.log)[1]
        check(server, SMOLLM2, dtype, ["The capital of France is"])


@on("rtx3090")
def test_an_overflowing_model(checkpoints, card):
    """test_defaults.py has an unquantized one on the other cards."""
    model = overflows.overflowing(checkpoints, "qwen3", overflows.stream)
    with Server(model, "--dtype=float16", card=card, audit=True) as server:
        assert "Headroom rescales" in server.log
        check(server, model, "float16")


@on(*CARDS)
def test_an_overflowing_awq_model(checkpoints, tmp_path, card):
    source = overflows.overflowing(checkpoints, "qwen3", overflows.stream)
    quantized, dequantized = write_quantized(source, tmp_path, Scheme("awq"))
    with Server(quantized, card=card, audit=True) as server:
        assert "Headroom rescales" in server.log
        check(server, dequantized, "float16")


@full
@pytest.mark.parametrize("scheme", [None, Scheme("awq")], ids=["plain", "awq"])
def test_an_h100_gives_stock_vllms_bits_in_bfloat16(checkpoints, tmp_path, scheme):
    # Wide enough for Humming to split its sums.
    model = overflows.overflowing(checkpoints, "qwen3", intermediate_size=2048)
    if scheme:
        model, _ = write_quantized(model, tmp_path, scheme)

    def answers(env):
        with Server(
            model, "--dtype=bfloat16", env=env, card="h100", audit=True
        ) as server:
            assert ("The audit passes" in server.log) == (not env)
            for prompt in PROMPTS:
                for sampling in ({}, {"temperature": 1, "seed": 0}):
                    choice = server.complete(prompt, 4, logprobs=20, **sampling)
                    yield choice.token_ids, choice.logprobs.top_logprobs

    assert list(answers({})) == list(answers({"VLLM_PLATFORM_HARDWARE": "none"}))
