"""A server that could answer nothing stops at start-up, with the layer and the cure."""

import pytest
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    BertConfig,
)

from tests.support import overflows
from tests.support.commands import run
from tests.support.machines import full
from tests.support.models import VOCAB_SIZE, byte_tokenizer
from tests.support.server import Server, startup_error

pytestmark = pytest.mark.each_release

HALF = "--dtype=float16"


def before_a_gelu(model):
    """No power of two passes through it, so headroom cannot help."""
    overflows.scale(
        model, r"h\.1\.mlp\.c_fc\.weight|layer\.1\.intermediate\.dense\.w", 2**17
    )


def constant(model):
    model.encoder.layer[1].output.LayerNorm.weight.data.zero_()
    model.encoder.layer[1].output.LayerNorm.bias.data.normal_()


def bert(checkpoints, kind, edit):
    def build():
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
        sizes |= {"num_hidden_layers": 2, "num_labels": 1, "initializer_range": 0.08}
        model = kind.from_config(BertConfig(vocab_size=VOCAB_SIZE, **sizes))
        edit(model)
        return model, byte_tokenizer()

    return checkpoints.save(f"bert-{kind.__name__}-{edit.__name__}", build)


def last_line(*arguments):
    return startup_error(*arguments).splitlines()[-1]


def test_an_overflow_that_nothing_cures(checkpoints):
    model = overflows.overflowing(checkpoints, "gpt2", before_a_gelu)
    words = last_line(model, HALF, "--fp32-reduce=all")
    assert "inf in the output of transformer.h.1.mlp.c_fc" in words
    assert "--dtype bfloat16" in words
    assert "--fp32-reduce" not in words


@full
@pytest.mark.parametrize("is_embedder", [False, True])
def test_the_llm_class_raises(checkpoints, is_embedder):
    model = overflows.overflowing(checkpoints, "gpt2", before_a_gelu)
    if is_embedder:
        model = bert(checkpoints, AutoModel, constant)
    result = run("python", "-c", f"import vllm; vllm.LLM('{model}', dtype='float16')")
    assert result.returncode
    assert "even harmless prompts fail" in result.stderr.splitlines()[-1]


@full
def test_the_cure_is_the_flag_that_was_given(checkpoints):
    model = overflows.overflowing(checkpoints, "qwen3", overflows.stream)
    assert "float16: remove --no-headroom, or" in last_line(
        model, HALF, "--no-headroom"
    )


@full
@pytest.mark.parametrize(
    ("kind", "edit", "named"),
    [
        (AutoModel, before_a_gelu, "layer.1.intermediate.dense"),
        (AutoModelForSequenceClassification, before_a_gelu, "layer.1.intermediate"),
        (AutoModel, constant, "every text the same embedding"),
    ],
)
def test_embedding_and_scoring_models(checkpoints, kind, edit, named):
    assert named in last_line(bert(checkpoints, kind, edit), HALF)


@full
def test_dummy_weights_start_and_answer(checkpoints):
    # So small that every logit underflows to zero.
    flags = ("--load-format=dummy", '--hf-overrides={"rms_norm_eps": 1e20}')
    with Server(checkpoints.tiny("qwen3"), HALF, *flags) as server:
        assert server.complete("Hello").text == "!" * 8
