"""The guards on simulated cards, with vLLM's compilation, graphs and cache on."""

import time
from contextlib import suppress

import openai
import pytest
import torch

from tests.guards.test_audit import DISAGREED, wait_for
from tests.support import cards, multimodal, overflows
from tests.support.models import TRAP_TOKEN, random_prompt
from tests.support.oracle import assert_greedy
from tests.support.quantize import Scheme, write_quantized
from tests.support.server import PROBE, Server

full = pytest.mark.full
HALF = ("--dtype", "float16")
CARDS = ["t4", "h100", "rx7900", "rx6800"]
ATTENTION = {"h100": "FLASH_ATTN"}
PROMPTS = [random_prompt(70, seed=1), random_prompt(5, seed=2)]
TRAPPED = [5, TRAP_TOKEN, 7]


def check(server, prompts=PROMPTS, reference=None):
    for choice in server.complete_together(prompts, 3, logprobs=0, ignore_eos=True):
        assert_greedy(reference or server.model, choice, "float16")


def counts_during(server, action):
    (before,) = server.probe("count_graphs")
    action()
    (after,) = server.probe("count_graphs")
    return {name: count - before.get(name, 0) for name, count in after.items()}


def wait_for_full_speed(server):
    deadline = time.monotonic() + 400
    while "full speed again" not in server.log:
        assert time.monotonic() < deadline
        assert "That failed" not in server.log
        time.sleep(0.5)


def assert_fast(server, compiled=True):
    used = counts_during(server, lambda: check(server, [*PROMPTS, TRAPPED]))
    assert used["replays"] >= 2
    assert not used["captures"]
    assert bool(used.get("compiled kernels")) == compiled


@pytest.mark.parametrize(
    "card", [pytest.param(c, marks=() if c == "rx6800" else full) for c in CARDS]
)
def test_a_nan_is_recovered_and_a_rare_word_cured(checkpoints, card):
    model = overflows.overflowing(checkpoints, "qwen3", overflows.rare_stream)
    with Server(model, *HALF, *PROBE, card=card) as server:
        if card != cards.REAL:  # whose backends and memory are not the test's to choose
            attention = ATTENTION.get(card, "TRITON_ATTN")
            assert f"Using {attention} for attention" in server.log
            assert "Extended KV cache" in server.log
        assert "room to spare" in server.log
        assert counts_during(server, lambda: check(server))["replays"] >= 2

        server.probe("corrupt_cache", skip=1)
        check(server, [random_prompt(20, seed=3)])
        assert server.metric("vllm:guard_recomputations_total") == 1

        check(server, [TRAPPED])
        assert '{"stream": ' in server.log
        wait_for_full_speed(server)
        assert_fast(server)


@full
def test_with_the_guards_off_both_give_token_0(checkpoints):
    model = overflows.overflowing(checkpoints, "qwen3", overflows.rare_stream)
    with Server(model, *HALF, *PROBE, "--guards", "off", card="h100") as server:
        assert server.complete(TRAPPED, 3).text == "!!!"
        server.probe("corrupt_cache", skip=1)
        assert server.complete(PROMPTS[1], 4).text.endswith("!!!")


@full
def test_a_cure_that_folds_into_the_weights_keeps_the_graphs(checkpoints):
    def faint(model):
        """The values overflow, and the stream after them does not."""
        model.model.layers[0].self_attn.o_proj.weight.data *= 2**-8

    model = overflows.trapped_in(checkpoints, "self_attn.v_proj", faint)
    with Server(model, *HALF, *PROBE, card="h100") as server:
        check(server, [TRAPPED])
        assert "Headroom is widened" in server.log
        assert_fast(server)
        assert "compiled and captured again" not in server.log


@full
@pytest.mark.each_release
def test_a_draft_model_follows_the_target_out_of_its_graphs_and_back(checkpoints):
    model = overflows.overflowing(checkpoints, "qwen3", overflows.rare_stream)
    flags = ("--speculative-config.method=draft_model", *HALF, *PROBE)
    flags += (f"--speculative-config.model={checkpoints.tiny('qwen3')}",)
    flags += ("--speculative-config.num_speculative_tokens=2",)
    with Server(model, *flags, card="h100") as server:
        (at_start,) = server.probe("count_graphs")
        check(server, [TRAPPED, *PROMPTS])
        wait_for_full_speed(server)
        assert server.probe("count_graphs")[0]["captures"] == 2 * at_start["captures"]
        assert_fast(server)


@full
def test_a_released_qwen3_5_has_its_stream_rescaled(checkpoints):
    model = multimodal.qwen3_5(checkpoints, overflows.stream)
    with Server(model, *HALF, *PROBE, "--language-model-only", card="rx7900") as server:
        assert '"stream": ' in server.log
        assert counts_during(server, lambda: check(server, PROMPTS[1:]))["replays"]


@full
def test_a_multimodal_model_reuses_code_only_under_the_same_plan(checkpoints, tmp_path):
    def more_stream(model):
        overflows.stream(model)
        overflows.scale(model, "down_proj", 4)

    path, env = tmp_path / "model", {"VLLM_CACHE_ROOT": str(tmp_path)}
    flags = (*HALF, "--mm-encoder-attn-backend", "TORCH_SDPA")
    for edits, is_cached in [([], False), ([more_stream], False), ([], True)]:
        source, model, _ = multimodal.llava(checkpoints, *edits)
        path.unlink(missing_ok=True)
        path.symlink_to(source)
        with Server(path, *flags, env=env, card="h100") as server:
            assert ("Directly load AOT" in server.log) == is_cached
            choice = server.complete(PROMPTS[1], 3, logprobs=0)
        multimodal.assert_text_answer(model, choice)


@full
def test_a_traced_step_takes_no_more_memory_than_profiling_saw(checkpoints):
    def wide(model):
        model.model.layers[0].mlp.gate_proj.weight.data[:, 0] = 30_000

    model = overflows.overflowing(
        checkpoints, "qwen3", overflows.rare_stream, wide, intermediate_size=16384
    )
    sizes = ("--max-num-batched-tokens=1000", "--max-model-len=1024")
    with Server(model, *HALF, *sizes, *PROBE, card="h100") as server:
        server.probe("start_measuring_memory")
        with pytest.raises(Exception, match="first bad value"):
            server.complete([*random_prompt(999, seed=0), TRAP_TOKEN])
        ((profiled, *steps),) = server.probe("memory_peaks")
    assert profiled > 64 << 20
    assert max(steps) <= profiled * 1.02


@full
def test_the_audits_noise_takes_no_more_memory_than_profiling_saw(checkpoints):
    model = overflows.overflowing(checkpoints, "qwen3", intermediate_size=16384)
    device = ("--worker-extension-cls", "tests.support.wrong_devices.WrongDevice")
    flags = ("--max-num-batched-tokens=256", "--max-model-len=512", "--audit-share=1")
    with Server(model, *HALF, *flags, *device, card="h100", audit=True) as server:
        server.probe("start_measuring_memory")
        # In the block table, since a graph's replay would skip a fault in Python.
        server.probe("go_wrong", fault="hit")

        def is_caught():
            with suppress(openai.InternalServerError):  # the watch may be first
                server.complete(random_prompt(300, seed=0), 20, ignore_eos=True)
            return server.metric(DISAGREED)

        wait_for(is_caught, 120)
        ((profiled, *steps),) = server.probe("memory_peaks")
    assert profiled > 16 << 20
    assert max(steps) <= profiled * 1.02


@full
@pytest.mark.parametrize(
    ("flags", "is_right"),
    [
        (["--fp32-reduce=none"], False),  # Marlin
        (["--fp32-reduce=none", "--linear-backend=humming"], False),  # its stream-K
        ([], True),
    ],
)
@pytest.mark.each_release
def test_terms_that_cancel_on_a_t4(checkpoints, tmp_path, flags, is_right):
    def cancelling(model):
        """Two equal units, far apart in a long sum, add 200,000 and take it away."""
        mlp, units = model.model.layers[0].mlp, [0, 2016]
        model.model.embed_tokens.weight.data[:, 0] = 40
        for projection in (mlp.gate_proj, mlp.up_proj):
            projection.weight.data[units] = 0.01
            projection.weight.data[units, 0] = 4
        mlp.down_proj.weight.data[7, units] = torch.tensor([300.0, -300.0])

    source = overflows.overflowing(
        checkpoints, "qwen3", cancelling, intermediate_size=2048
    )
    scheme = Scheme("gptq", symmetric=True)
    quantized, dequantized = write_quantized(source, tmp_path, scheme)
    with Server(quantized, "--guards=off", *flags, card="t4") as server:
        if is_right:
            check(server, PROMPTS[1:], dequantized)
        else:
            assert server.complete(PROMPTS[1], 3).text == "!!!"
