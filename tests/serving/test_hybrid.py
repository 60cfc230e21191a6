"""Qwen3.5's gated-delta-net layers and their state."""

import pytest

from tests.support import multimodal, npu, overflows
from tests.support.machines import SMALL, full, is_interpreted, on
from tests.support.models import random_prompt
from tests.support.oracle import assert_greedy
from tests.support.quantize import Scheme, write_quantized
from tests.support.server import PROBE, Server

FLAGS = ("--language-model-only", "--enable-prefix-caching", *SMALL, *PROBE)
LONG = random_prompt(420, seed=1)


def check(server, prompts, reference=None, dtype="float16", tokens=8):
    for choice in server.complete_together(
        prompts, tokens, logprobs=0, ignore_eos=True
    ):
        assert_greedy(reference or server.model, choice, dtype)


class TestState:
    @pytest.fixture(scope="class", params=[None, pytest.param(npu.CARD, marks=full)])
    def server(self, checkpoints, request):
        flags = (*FLAGS, "--dtype", "float32", "--max-num-batched-tokens", 200)
        with Server(
            multimodal.qwen3_5(checkpoints), *flags, card=request.param
        ) as server:
            yield server

    def test_batches_chunks_and_decoding_across_blocks(self, server):
        prompts = [LONG[:1], LONG[5:30], LONG[7:32], LONG[::-1]]
        check(server, prompts, dtype="float32", tokens=140)
        if "NATIVE_PAGED" in server.log:
            assert "Using native for gated delta nets" in server.log
            assert "Using replay for decode steps" in server.log

    def test_a_cached_prefix(self, server):
        for prompt in (LONG, LONG, [*LONG[:300], 5, 6]):
            check(server, [prompt], dtype="float32")
        assert server.metric("vllm:prefix_cache_hits_total") >= 256

    def test_stale_state_is_never_read(self, server):
        server.reset_prefix_cache()
        server.probe("fill_states_with_nan")
        check(server, [LONG[:1], LONG], dtype="float32")
        assert server.metric("vllm:guard_flagged_tokens_total") == 0

    def test_a_poisoned_state_is_scrubbed(self, server):
        check(server, [LONG], dtype="float32")
        server.probe("fill_states_with_nan")
        (before,) = server.probe("count_poisoned_states")
        for _ in range(2):
            check(server, [LONG], dtype="float32")
        assert server.metric("vllm:guard_recomputations_total") == 1
        assert server.probe("count_poisoned_states")[0] < before


@on(quick=False)
def test_awq_with_headroom_and_a_float32_state(checkpoints, tmp_path, card):
    source = multimodal.qwen3_5(checkpoints, overflows.stream)
    skipped = ["visual", "in_proj_a", "in_proj_b"]
    quantized, dequantized = write_quantized(
        source,
        tmp_path,
        Scheme("awq"),
        dict.fromkeys(skipped),
        modules_to_not_convert=skipped,
    )
    with Server(quantized, *FLAGS, card=card) as server:
        prompts = [LONG[:140], LONG[:150]]
        for prompt in prompts:
            check(
                server, [prompt], dequantized, tokens=2 if is_interpreted(card) else 8
            )
        assert server.metric("vllm:prefix_cache_hits_total") > 0
        assert "Headroom rescales" in server.log
        assert server.probe("state_dtype") == ["torch.float32"]


@full
@pytest.mark.parametrize("flags", [("-tp", 2), ("--no-enable-prefix-caching",)])
def test_in_bfloat16(checkpoints, flags):
    model = multimodal.qwen3_5(checkpoints)
    with Server(model, *FLAGS, "--dtype", "bfloat16", *flags) as server:
        check(server, [LONG[:3], LONG], dtype="bfloat16")
