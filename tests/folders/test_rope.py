"""RoPE scaling that is added to a config keeps the model's own base."""

import copy
import json

import pytest

from tests.support.folders import last_line
from tests.support.machines import SMALL, full
from tests.support.models import byte_tokenizer, random_prompt, tiny_model
from tests.support.oracle import assert_greedy
from tests.support.rewriting import rewritten
from tests.support.server import Server

BASE = {"rope_type": "default", "rope_theta": 500.0}
HALF = BASE | {"partial_rotary_factor": 0.5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
OLD_YARN = {"type" if key == "rope_type" else key: YARN[key] for key in YARN}
LINEAR = {"rope_type": "linear", "factor": 4.0}


def by_layer(scaling):
    return {"full_attention": BASE | scaling, "sliding_attention": BASE}


def model_with(checkpoints, folder, architecture, rope, **fields):
    def build():
        return tiny_model(architecture), byte_tokenizer()

    source = checkpoints.save(architecture, build)
    return rewritten(source, folder, rope_parameters=copy.deepcopy(rope), **fields)


def check(model, right, *flags):
    with Server(
        model, *SMALL, "--dtype=float32", "--max-model-len=256", *flags
    ) as server:
        choice = server.complete(random_prompt(150, 0), 4, logprobs=0, ignore_eos=True)
    assert_greedy(right, choice, "float32")
    return choice


@pytest.mark.parametrize(
    ("architecture", "own", "added"),
    [("qwen3", BASE, YARN), pytest.param("glm4", HALF, OLD_YARN, marks=full)],
)
def test_an_older_block_beside_the_new(checkpoints, tmp_path, architecture, own, added):
    model = model_with(
        checkpoints, tmp_path / "m", architecture, own, rope_scaling=added
    )
    right = model_with(checkpoints, tmp_path / "right", architecture, own | YARN)
    choice = check(model, right)
    lost = own | YARN | {"rope_theta": 10_000.0}  # as Transformers reads the two
    wrong = model_with(checkpoints, tmp_path / "wrong", architecture, lost)
    with pytest.raises(AssertionError):
        assert_greedy(wrong, choice, "float32")


@full
def test_two_blocks_that_disagree(checkpoints, tmp_path):
    model = model_with(
        checkpoints, tmp_path / "m", "qwen3", BASE | LINEAR, rope_scaling=YARN
    )
    assert "rope_parameters is linear, and rope_scaling yarn" in last_line(model)


@full
@pytest.mark.parametrize(
    ("architecture", "own", "override", "meant"),
    [
        ("llama", BASE, {"rope_parameters": YARN}, BASE | YARN),
        ("glm4", HALF, {"rope_scaling": OLD_YARN}, HALF | YARN),
        ("qwen3", BASE | YARN, {"rope_scaling": None}, BASE),
        ("qwen3", BASE, {"rope_theta": 77.0}, BASE | {"rope_theta": 77.0}),
        (
            "qwen3",
            BASE,
            {"rope_theta": 77.0, "rope_scaling": YARN},
            YARN | {"rope_theta": 77.0},
        ),
        ("gemma3_text", by_layer({}), {"rope_scaling": LINEAR}, by_layer(LINEAR)),
    ],
)
def test_an_override(checkpoints, tmp_path, architecture, own, override, meant):
    model = model_with(checkpoints, tmp_path / "m", architecture, own)
    right = model_with(checkpoints, tmp_path / "right", architecture, meant)
    check(model, right, "--hf-overrides", json.dumps(override))


@full
def test_ministrals_queries_grow_past_its_original_length(checkpoints, tmp_path):
    rope = BASE | YARN | {"original_max_position_embeddings": 32, "factor": 32.0}
    rope |= {"llama_4_scaling_beta": 0.5}
    model = model_with(checkpoints, tmp_path / "m", "ministral3", rope)
    check(model, model)
