"""Class C: models whose activations pass 65,504 give float32's answers in float16."""

import json
import re
import shlex

import pytest
import requests

from tests.support import npu, overflows
from tests.support.gguf_models import GgufFiles
from tests.support.models import random_prompt
from tests.support.oracle import assert_greedy, mean_kl
from tests.support.overflows import (
    experts,
    gated_product,
    overflowing,
    queries,
    sandwich,
    stream,
    values,
)
from tests.support.quantize import Scheme, write_quantized
from tests.support.server import PROBE, Server, startup_error

full = pytest.mark.full
HALF = ("--dtype", "float16")
PROMPTS = [random_prompt(length, seed=length) for length in (1, 20, 150)]
TEXT = (
    "Glaciers form where more snow falls each winter than melts in summer. Over many "
    "years the lower layers are pressed into ice, which creeps downhill under its own "
    "weight and carves wide valleys. When the climate warms, the ice retreats and "
    "leaves behind ridges of gravel, long lakes and boulders far from their source."
)


def check(server, reference=None, prompts=PROMPTS, **parameters):
    for choice in server.complete_together(
        prompts, 8, logprobs=0, ignore_eos=True, **parameters
    ):
        assert_greedy(reference or server.model, choice, "float16")


def factors_of(server):
    return json.loads(re.findall(r"--headroom-factors '(.*)'", server.log)[-1])


def everywhere(checkpoints, architecture="qwen2"):
    return overflowing(checkpoints, architecture, gated_product, values, queries)


@pytest.mark.parametrize(
    ("architecture", "edits", "flags", "sites"),
    [
        (
            "qwen2",
            [gated_product, values, queries],
            [],
            ["down_proj", "o_proj", "query"],
        ),
        ("gemma3_text", [sandwich, queries], [], ["stream", "output", "query"]),
        ("gpt2", [stream], [], ["stream"]),
        ("qwen3_moe", [experts], [], ["inner"]),
        pytest.param("llama", [stream], ["-pp", 2], ["stream"], marks=full),
        pytest.param("qwen2", [stream], ["-tp", 2], ["stream"], marks=full),
        pytest.param("qwen3", [values, queries], ["-tp", 2], ["o_proj"], marks=full),
        pytest.param("mixtral", [stream], [], ["stream"], marks=full),
        pytest.param("gemma2", [sandwich], [], ["stream", "output"], marks=full),
        pytest.param("glm4", [sandwich], [], ["stream", "output"], marks=full),
    ],
)
def test_it_matches_transformers(checkpoints, architecture, edits, flags, sites):
    with Server(
        overflowing(checkpoints, architecture, *edits), *HALF, *flags
    ) as server:
        check(server)
        moved = factors_of(server)
        assert all(any(part in site for site in moved) for part in sites), moved
        assert server.metric("vllm:guard_headroom_rescales_total") > 0


@full
@pytest.mark.parametrize(
    ("architecture", "edit"),
    [
        ("llama", gated_product),
        ("qwen3", values),
        ("qwen3", queries),
        ("gpt2", stream),
        ("qwen3_moe", experts),
    ],
)
def test_each_edit_gives_garbage_with_the_guards_off(checkpoints, architecture, edit):
    model = overflowing(checkpoints, architecture, edit)
    with Server(model, *HALF, "--guards", "off") as server:
        assert "!!!!" in server.complete(PROMPTS[2]).text


@full
def test_observing_logs_factors_that_a_replica_takes(checkpoints):
    model = everywhere(checkpoints)
    with Server(model, *HALF, "--guards", "observe") as server:
        assert server.complete(PROMPTS[2]).text == "!" * 8
        flag = shlex.split(re.search("would rescale.*(--headroom.*)", server.log)[1])
    with Server(model, *HALF, *flag, *PROBE) as server:
        check(server)
        assert factors_of(server) == json.loads(flag[1])

        rpc = f"{server.url}/collective_rpc"
        requests.post(rpc, json={"method": "reload_weights"}).raise_for_status()
        server.reset_prefix_cache()
        check(server)
        saving = {"method": "save_sharded_state", "args": [str(model / "saved")]}
        assert not requests.post(rpc, json=saving).ok
        assert "Save it from a server with --no-headroom" in server.log
        assert not (model / "saved").exists()


@full
def test_a_misspelt_site_is_refused(checkpoints):
    flags = (*HALF, "--headroom-factors", '{"straem": 4}')
    assert "Did you mean 'stream'" in startup_error(checkpoints.tiny("qwen3"), *flags)


@full
@pytest.mark.parametrize("flag", ["--no-headroom", "--load-format=dummy"])
def test_gemma_is_still_refused_without_headroom(checkpoints, flag):
    log = startup_error(checkpoints.tiny("gemma2"), *HALF, flag)
    assert "does not support float16" in log


@full
def test_a_healthy_model_is_left_bit_for_bit_alone(checkpoints):
    answers = []
    for guards in ("on", "off"):
        with Server(checkpoints.tiny("qwen3"), *HALF, "--guards", guards) as server:
            answers.append(server.complete(PROMPTS[2], logprobs=5).logprobs)
            assert ("room to spare" in server.log) == (guards == "on")
    assert answers[0] == answers[1]


@full
def test_a_structure_that_it_misreads_is_left_alone(checkpoints):
    # OLMo 2 feeds the stream to its blocks with no norm, so no factor passes through.
    model = overflowing(checkpoints, "olmo2", sandwich)
    log = startup_error(model, *HALF)
    assert "Headroom leaves the model as it is" in log
    assert "Headroom cannot help" in log.partition("Preflight refuses this model")[2]


@full
def test_awq_on_ascend(checkpoints, tmp_path):
    """tests/cards/test_main_job.py has the other platforms."""
    source = overflowing(checkpoints, "qwen3", stream)
    quantized, dequantized = write_quantized(source, tmp_path, Scheme("awq"))
    small = ("--kv-cache-memory-bytes", 1 << 26, "--max-num-seqs", 4)
    with Server(quantized, *small, card=npu.CARD) as server:
        check(server, dequantized, PROMPTS[1:2])
        assert "stream" in factors_of(server)


@full
def test_gptq_experts_under_tensor_parallel(checkpoints, tmp_path):
    source = overflowing(checkpoints, "mixtral", experts, values)
    quantized, dequantized = write_quantized(source, tmp_path, Scheme("gptq"))
    with Server(quantized, "-tp", 2) as server:
        check(server, dequantized)
        assert len(factors_of(server)) > 1


@full
def test_gguf_takes_any_factors(tmp_path):
    files = GgufFiles(tmp_path)
    path = files.quantized("llama", "Q4_K_M")
    factors = {"stream": 64, "model.layers.1.mlp.down_proj.input": 16}
    with Server(path, *HALF, "--headroom-factors", json.dumps(factors)) as server:
        check(server, files.dequantized("llama", path))


@full
def test_a_lora_adapter_is_scaled_too(checkpoints, tmp_path):
    model = overflowing(checkpoints, "qwen3", stream)
    adapter, merged = overflows.lora(model, tmp_path)
    with Server(
        model, *HALF, "--enable-lora", "--lora-modules", f"a={adapter}"
    ) as server:
        check(server)
        server.model = "a"
        check(server, merged)


@full
class TestSmollm2:
    FLAGS = (*HALF, "--max-logprobs", 64)

    def test_with_the_guards_off_it_gives_token_0(self, checkpoints):
        with Server(overflows.smollm2(checkpoints), *HALF, "--guards", "off") as server:
            choice = server.complete("The capital of France is", 20)
        assert (choice.token_ids, choice.finish_reason) == ([0] * 20, "length")

    def test_it_is_as_good_as_a_healthy_float16_model(self, checkpoints):
        with Server(overflows.smollm2(checkpoints), *self.FLAGS) as server:
            print("KL", kl := mean_kl(server.model, server, TEXT))
        assert kl < 1e-4

    def test_bfloat16_is_further_off(self, checkpoints):
        flags = (*self.FLAGS, "--dtype", "bfloat16")
        with Server(overflows.smollm2(checkpoints), *flags) as server:
            print("KL", kl := mean_kl(server.model, server, TEXT))
        assert kl > 3e-4

    def test_as_awq(self, checkpoints, tmp_path):
        scheme = Scheme("awq", group_size=64)
        folders = write_quantized(overflows.smollm2(checkpoints), tmp_path, scheme)
        with Server(folders[0], *self.FLAGS) as server:
            print("KL", kl := mean_kl(folders[1], server, TEXT))
            assert "stream" in factors_of(server)
        assert kl < 1e-4

    def test_compiled(self, checkpoints):
        with Server(
            overflows.smollm2(checkpoints), *self.FLAGS, "-cc.mode=3"
        ) as server:
            print("KL", kl := mean_kl(server.model, server, TEXT))
        assert kl < 1e-4


@full
def test_compiled_code_is_reused_only_under_the_same_factors(checkpoints, tmp_path):
    """The path is the same each time."""
    model, env = tmp_path / "model", {"VLLM_CACHE_ROOT": str(tmp_path)}
    scaled, flags = overflowing(checkpoints, "qwen3", stream), (*HALF, "-cc.mode=3")
    model.symlink_to(scaled)
    with Server(model, *flags, "--guards=off", env=env) as server:
        assert server.complete(PROMPTS[2]).text == "!" * 8
    for source in (scaled, checkpoints.tiny("qwen3"), scaled):
        model.unlink()
        model.symlink_to(source)
        with Server(model, *flags, env=env) as server:
            check(server, source)
