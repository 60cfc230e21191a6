"""Files from llama.cpp's converter, served, against Transformers on their sources."""

import pytest

from tests.support.gguf_converted import MODELS
from tests.support.layers import blames_a_layer
from tests.support.models import random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import PROBE, Server

pytestmark = pytest.mark.full
FLOAT32 = ("--dtype", "float32")
SHORT = ("--max-model-len", 256)


def check(path, reference, env, *flags, lengths=(1, 17, 150)):
    prompts = [random_prompt(length, seed=length) for length in lengths]
    with Server(path, *FLOAT32, *PROBE, *flags, env=env) as server:
        choices = server.complete_together(prompts, 8, logprobs=0, ignore_eos=True)
        weight_bytes = sum(server.probe("weight_bytes"))
        assert not blames_a_layer(server.log)
        assert "does not read for this architecture" not in server.log
    for choice in choices:
        assert_greedy(reference, choice, "float32")
    return weight_bytes


@pytest.mark.parametrize("name", [name for name in MODELS if name != "phi3-long"])
def test_quantized(converted, env, name):
    path = converted.quantized(name, "Q4_K_M")
    weight_bytes = check(path, converted.dequantized(name, path), env, *SHORT)
    assert weight_bytes <= 1.15 * path.stat().st_size


@pytest.mark.parametrize(
    "name", ["gemma4-moe", "gpt-oss", "qwen3next", "glm4", "glm4moe"]
)
def test_on_two_workers(converted, env, name):
    path = converted.quantized(name, "Q8_0")
    check(path, converted.dequantized(name, path), env, *SHORT, "-tp", 2)


@pytest.mark.parametrize(
    "name", ["gemma4-moe", "gpt-oss", "qwen3next", "glm4moe", "ministral3"]
)
def test_floats(converted, env, name):
    check(converted.floats(name), converted.checkpoint(name), env, *SHORT)


def test_gpt_oss_with_only_its_experts_quantized(converted, env):
    check(converted.mxfp4("gpt-oss"), converted.checkpoint("gpt-oss"), env, *SHORT)


@pytest.mark.parametrize(
    ("flags", "lengths"), [((), (1, 50)), (SHORT, (70, 150))], ids=["short", "long"]
)
def test_longropes_factors_follow_the_servers_length(converted, env, flags, lengths):
    path = converted.quantized("phi3-long", "Q4_K_M")
    check(path, converted.dequantized("phi3-long", path), env, *flags, lengths=lengths)


@pytest.mark.parametrize("name", ["gemma4-e", "gpt-oss", "qwen3next", "glm4moe"])
def test_in_float16_on_a_card(converted, t4_env, name):
    path = converted.quantized(name, "Q4_K_M")
    sizes = ("--max-num-seqs=1", "--max-num-batched-tokens=8", "--max-model-len=16")
    with Server(path, "--dtype", "float16", *sizes, env=t4_env, card="t4") as server:
        choice = server.complete(random_prompt(6, seed=1), 3, logprobs=0)
    assert_greedy(converted.dequantized(name, path), choice, "float16")
