"""For each fp32 reduction, a checkpoint that is wrong without it and right with it."""

import pytest
import torch

from tests.support.models import byte_tokenizer, random_prompt, tiny_model
from tests.support.oracle import assert_greedy
from tests.support.overflows import huge_scores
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
    "attention": (huge_scores, ("--attention-reduce-in-fp32",), ()),
    "gemm": (cancelling_terms, ("--fp32-reduce", "gemm"), ()),
    "logits": (huge_logits, ("--fp32-reduce", "logits"), ()),
    "allreduce": (cancelling_terms, ("--fp32-reduce", "allreduce"), ("-tp", 4)),
}


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    ["attention", "gemm", "logits", "allreduce"],
)
def test_wrong_without_it_and_right_with_it(checkpoints, name):
    edit, switch_on, flags = CASES[name]

    def build():
        model = tiny_model("qwen2", tie_word_embeddings=False, rope_theta=1e12)
        edit(model)
        return model, byte_tokenizer()

    model = checkpoints.save(edit.__name__, build)
    flags = ("--dtype", "float16", "--guards", "off", *flags)
    off = ("--fp32-reduce", "none") if name in ("attention", "gemm") else ()
    with Server(model, *flags, *off) as server:
        assert server.complete(PROMPT).text == "!" * 8
    with Server(model, *flags, *off, *switch_on) as server:
        assert_greedy(model, server.complete(PROMPT, logprobs=0), "float16")
        assert f"{name} (asked for)" in server.log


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
