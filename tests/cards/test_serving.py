"""A small model through vLLM's GPU runner and Triton kernels, on simulated cards."""

import pytest

from tests.support import overflows
from tests.support.models import TRAP_TOKEN, random_prompt
from tests.support.oracle import assert_greedy, reference_logits
from tests.support.server import PROBE, Server, startup_error

OURS = ("--attention-backend", "TRITON_PAGED")
WITHOUT_US = {"VLLM_PLATFORM_HARDWARE": "none"}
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


@pytest.mark.full
@pytest.mark.each_release
def test_a_float8_cache_on_a_t4(checkpoints):
    model, flags = (
        checkpoints.tiny("qwen3"),
        ("--dtype=float16", "--kv-cache-dtype=fp8"),
    )
    stock = startup_error(model, *flags, card="t4", env=WITHOUT_US)
    assert "FP8 KV cache is not supported" in stock
    with Server(model, *flags, *PROBE, card="t4") as server:
        assert "Using TRITON_PAGED for attention: TRITON_ATTN refuses" in server.log
        assert server.probe("activation_dtypes") == [["torch.uint8"]]
        for choice in server.complete_together(PROMPTS, 3, logprobs=0):
            assert_greedy(model, choice, "float16", tolerance=0.15)


@pytest.mark.full
@pytest.mark.each_release
def test_a_radeons_window_never_lies_over_nan(checkpoints):
    """`selftest` says so. One request overflows, in blocks that another has left."""
    settings = {
        "sliding_window": 16,
        "use_sliding_window": True,
        "max_window_layers": 0,
    }
    model = overflows.overflowing(
        checkpoints, "qwen3", overflows.rare_stream, **settings
    )
    flags = ("--dtype=float16", "--guards=off", "--num-gpu-blocks-override=9")
    flags += ("--attention-backend=ROCM_ATTN",)
    with Server(model, *flags, "--max-model-len=96", *PROBE, card="rx6800") as server:
        assert "Using ROCM_ATTN for attention" in server.log
        stream = server.request(
            PROMPTS[0], 16, stream=True, ignore_eos=True, logprobs=0
        )
        chunks = [next(stream).choices[0]]
        for first in range(3):
            assert server.complete([first, TRAP_TOKEN] * 20, 1).text == "!"
        chunks += [chunk.choices[0] for chunk in stream]
        assert server.probe("count_values_in_block_0") == [0]
    whole = chunks[0]
    whole.token_ids = [token for chunk in chunks for token in chunk.token_ids]
    whole.logprobs = None
    assert_greedy(model, whole, "float16")


@pytest.mark.full
@pytest.mark.each_release
def test_a_soft_cap_on_a_radeon(checkpoints):
    model, flags = checkpoints.tiny("gemma2"), ("--dtype=bfloat16",)
    with Server(model, *flags, card="rx6800", env=WITHOUT_US) as server:
        stock = server.complete(PROMPTS[0], 1, prompt_logprobs=0)
    with Server(model, *flags, card="rx6800") as server:
        assert "Using TRITON_ATTN for attention: ROCM_ATTN ignores" in server.log
        ours = server.complete(PROMPTS[0], 1, prompt_logprobs=0)
    assert mean_gap(model, ours) < 0.05 < 0.15 < mean_gap(model, stock)


def mean_gap(model, choice):
    first, *rest = choice.prompt_token_ids
    expected = reference_logits(model, [first], rest).log_softmax(-1)
    served = [
        scores[str(t)]
        for t, scores in zip(rest, choice.prompt_logprobs[1:], strict=True)
    ]
    gaps = [
        row[t] - s["logprob"] for row, t, s in zip(expected, rest, served, strict=True)
    ]
    return sum(map(abs, gaps)) / len(gaps)
