"""Checkpoints that are wrong without an fp32 reduction, and right with it."""

import pytest
import torch

from tests.support.models import byte_tokenizer, random_prompt, tiny_model
from tests.support.oracle import assert_greedy
from tests.support.overflows import overflowing
from tests.support.server import Server, startup_error

PROMPT = random_prompt(12, seed=0)


def pin_channel(model):
    """Makes channel 0 of the residual stream a large constant, so that after any norm
    it is 8, the square root of the width, whatever the token."""
    model.model.embed_tokens.weight.data[:, 0] = 2048
    for name, weight in model.named_parameters():
        if "layernorm" in name or name == "model.norm.weight":
            weight.data.fill_(256)
            weight.data[0] = 1
        elif weight.ndim == 2 and weight.shape[1] == 64 and "embed" not in name:
            weight.data[:, 0] = 0


def cancelling_terms(model):
    """Four units of 40,000, far apart in K, that cancel in four output channels."""
    pin_channel(model)
    mlp, units = model.model.layers[1].mlp, [0, 32, 64, 96]
    mlp.gate_proj.weight.data[units] = mlp.up_proj.weight.data[units] = 0
    mlp.gate_proj.weight.data[units, 0] = mlp.up_proj.weight.data[units, 0] = 25
    mlp.down_proj.weight.data[:, units] = 0
    # Whatever the order of the sum, some channel meets two of the same sign first.
    signs = torch.tensor([[1.0, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]])
    mlp.down_proj.weight.data[1:4, units] = signs


def huge_logits(model):
    pin_channel(model)
    model.lm_head.weight.data[:, 0] = 10_000


CASES = {
    "logits": (huge_logits, ()),
    "allreduce": (cancelling_terms, ("-tp", 4)),
}


@pytest.mark.full
@pytest.mark.parametrize("name", CASES)
def test_wrong_without_it_and_right_with_it(checkpoints, name):
    edit, flags = CASES[name]

    def build():
        model = tiny_model("qwen2", tie_word_embeddings=False, rope_theta=1e12)
        edit(model)
        return model, byte_tokenizer()

    model = checkpoints.save(edit.__name__, build)
    flags = ("--dtype", "float16", "--guards", "off", *flags)
    with Server(model, *flags) as server:
        assert server.complete(PROMPT).text == "!" * 8
    with Server(model, *flags, "--fp32-reduce", name) as server:
        assert_greedy(model, server.complete(PROMPT, logprobs=0), "float16")
        assert f"{name} (asked for)" in server.log


@pytest.mark.full
def test_the_cpus_matmuls_sum_in_fp32_even_under_none(checkpoints):
    model = overflowing(
        checkpoints, "qwen2", cancelling_terms, tie_word_embeddings=False
    )
    with Server(
        model, "--dtype=float16", "--guards=off", "--fp32-reduce=none"
    ) as server:
        assert_greedy(model, server.complete(PROMPT, logprobs=0), "float16")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--fp32-reduce", "gemm,logit"), "Did you mean 'logits'"),
        (("--gemm-kernel", "fbgem"), "Did you mean 'fbgemm'"),
        (
            ("--gemm-kernel", "fbgemm", "--dtype", "float32"),
            "does not take these weights",
        ),
    ],
)
def test_what_cannot_be_honoured_is_an_error(checkpoints, flags, message):
    assert message in startup_error(checkpoints.tiny("qwen3"), *flags)
