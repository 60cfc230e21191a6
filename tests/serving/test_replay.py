"""The CPU replays decode steps, and stops wherever the model's Python matters."""

import pytest
import requests

from tests.support import overflows
from tests.support.gguf_models import GgufFiles
from tests.support.models import byte_tokenizer, random_prompt, tiny_model
from tests.support.oracle import assert_greedy
from tests.support.server import PROBE, Server

full = pytest.mark.full
PROMPTS = [random_prompt(length, seed=length) for length in (5, 30, 70)]
REPLAYS = "Using replay for decode steps"
LONG = {"max_tokens": 60, "logprobs": 0, "ignore_eos": True}


class TestDense:
    @pytest.fixture(scope="class")
    def server(self, checkpoints):
        flags = ("--dtype", "float32", "--no-enable-prefix-caching", *PROBE)
        with Server(checkpoints.tiny("llama"), *flags) as server:
            yield server

    def test_answers_match_transformers(self, server):
        answers = server.complete_together(PROMPTS, **LONG)
        for choice in [*answers, *(server.complete(p, **LONG) for p in PROMPTS)]:
            assert_greedy(server.model, choice, "float32")
        assert REPLAYS in server.log

    def test_code_added_later_runs_in_every_step(self, server):
        expected = server.complete(PROMPTS[0], **LONG)
        before = server.metric("vllm:guard_recomputations_total")
        server.probe("corrupt_layer", name="model.layers.1.self_attn.attn", skip=40)
        found = server.complete(PROMPTS[0], **LONG)
        server.probe("repair")
        assert server.metric("vllm:guard_recomputations_total") == before + 1
        assert found.token_ids == expected.token_ids
        assert "it runs code from tests.support.faults" in server.log

    def test_reloaded_weights_are_used(self, server, checkpoints):
        def build():
            return tiny_model("llama", initializer_range=0.15), byte_tokenizer()

        def reload(path):
            body = {"method": "reload_weights", "kwargs": {"weights_path": str(path)}}
            requests.post(f"{server.url}/collective_rpc", json=body).raise_for_status()

        other = checkpoints.save("other-llama", build)
        server.complete(PROMPTS[0], **LONG)
        reload(other)
        assert_greedy(other, server.complete(PROMPTS[0], **LONG), "float32")
        reload(server.model)


@full
@pytest.mark.parametrize(
    "name",
    [
        *("qwen3", "gemma3_text", "gpt2", "qwen3_moe"),
        *("llama Q4_K_M", "qwen3_5_moe_text Q4_K_M"),
    ],
)
def test_it_changes_no_bit(checkpoints, tmp_path, name):
    if " " in name:
        model = GgufFiles(tmp_path).quantized(*name.split())
    else:
        model = checkpoints.tiny(name)
    answers = []
    for flags in ((), ("--enforce-eager",)):
        with Server(model, "--dtype", "bfloat16", *flags) as server:
            answers.append([server.complete(p, **LONG).logprobs for p in PROMPTS])
            assert (REPLAYS in server.log) == (not flags)
    assert answers[0] == answers[1]


@full
def test_one_recording_serves_each_adapter_and_none(checkpoints, tmp_path):
    model = checkpoints.tiny("llama")
    adapter, merged = overflows.lora(model, tmp_path)
    flags = ("--dtype=float16", "--enable-lora", f"--lora-modules=tuned={adapter}")
    with Server(model, *flags) as server:
        for name, reference in [(str(model), model), ("tuned", merged)] * 2:
            choice = server.complete(PROMPTS[0], model=name, **LONG)
            assert_greedy(reference, choice, "float16")
            assert REPLAYS in server.log
        assert "own code for decode steps" not in server.log


@full
def test_a_replay_that_differs_by_a_bit_is_dropped(checkpoints):
    # This attention runs as Python in a replay, so the recorder cannot see its fault.
    flags = ("--dtype=float32", "--attention-backend=TORCH_PAGED", *PROBE)
    with Server(checkpoints.tiny("llama"), *flags) as server:
        assert_greedy(server.model, server.complete(PROMPTS[0], **LONG), "float32")
        assert REPLAYS in server.log
        server.probe("jitter_attention")
        assert_greedy(server.model, server.complete(PROMPTS[0], **LONG), "float32")
        assert "a replay differed from the model" in server.log


@full
def test_a_rotation_that_depends_on_the_length_is_not_replayed(checkpoints):
    def build():
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000.0}
        return tiny_model("llama", rope_parameters=rope), byte_tokenizer()

    model = checkpoints.save("dynamic-rope", build)
    with Server(model, "--dtype", "float32") as server:
        assert_greedy(model, server.complete(PROMPTS[1], **LONG), "float32")
        assert "Using the model's own code for decode steps: it calls" in server.log
