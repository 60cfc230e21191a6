"""`vllm serve` on the simulator, under vllm-ascend with its defaults."""

from functools import partial

import pytest

from tests.cards.test_ascend import HALF, LONG_PROMPT, steps_of, wide_heads
from tests.cards.test_defaults import wait_for_full_speed
from tests.guards.test_watch import assert_caught, beside_a_neighbour
from tests.support import overflows
from tests.support.gguf_models import GgufFiles
from tests.support.models import TRAP_TOKEN, random_prompt
from tests.support.modelslim import write_w8a8
from tests.support.npu import guest
from tests.support.oracle import assert_greedy
from tests.support.quantize import Scheme, write_quantized
from tests.support.replies import SPOILING
from tests.support.server import Server
from tests.support.versions import IS_VLLM_0_35

pytestmark = [
    pytest.mark.each_release,
    pytest.mark.full,
    pytest.mark.skipif(not IS_VLLM_0_35, reason="vllm-ascend is for vLLM 0.35"),
]
# Warm-up fills the largest batch, and the interpreter runs one program at a time.
SIZES = ("--max-num-seqs=4", "--max-num-batched-tokens=128", "--max-model-len=512")
PROMPTS = [random_prompt(150, seed=1), random_prompt(5, seed=2)]
TRAPPED = [5, TRAP_TOKEN, 7]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # it writes logs here


def serve(model, *flags):
    memory = "--gpu-memory-utilization=0.05"
    return Server(model, *HALF, *SIZES, memory, *SPOILING, *flags, card=guest.CARD)


def check(server, reference=None, prompts=PROMPTS, tolerance=None, length=4):
    choices = server.complete_together(prompts, length, logprobs=0, ignore_eos=True)
    for choice in choices:
        assert_greedy(reference or server.model, choice, "float16", tolerance)


def check_in_graphs(server, reference=None, prompts=PROMPTS, tolerance=None):
    """Every step that only decodes is a replay. How many there are depends on when the
    prompts arrive, and on the prefills that verify a random model's replies."""
    (before,) = server.probe("count_graphs")
    for batch in (prompts, prompts[-1:]):
        # Long enough to decode together, though they arrive some steps apart.
        answer = partial(check, server, reference, batch, tolerance, length=8)
        steps = steps_of(server, answer)
        decoding = [step for step in steps if step["tokens"] == step["requests"]]
        assert len(decoding) >= 3, steps
        assert len(batch) == 1 or any(step["requests"] > 1 for step in decoding), steps
        assert all(step["replays"] for step in decoding), steps
    assert server.probe("count_graphs")[0]["captures"] == before["captures"]


def rare_stream(checkpoints):
    return overflows.overflowing(
        checkpoints, "qwen3", overflows.rare_stream, head_dim=128
    )


class TestTheGuards:
    @pytest.fixture(scope="class")
    def server(self, checkpoints):
        with serve(rare_stream(checkpoints)) as server:
            yield server

    def test_all_are_on_and_so_are_its_defaults(self, server):
        check_in_graphs(server)
        assert server.metric("vllm:guard_enabled") == 6
        for sign in ("enable_npugraph_ex is enabled", "ACL graph replay is active"):
            assert sign in server.log
        assert "FULL_AND_PIECEWISE" in server.log
        assert server.probe("schedules_ahead") == [True]

    def test_a_nan_is_recovered(self, server):
        server.probe("corrupt_cache", skip=1)
        check(server, prompts=[random_prompt(20, seed=3)])
        assert server.metric("vllm:guard_recomputations_total") == 1

    @pytest.mark.parametrize("stream", [False, True])
    def test_garbage_is_caught_in_mid_answer(self, server, stream):
        prompt = random_prompt(40, seed=4)
        reply = beside_a_neighbour(server, prompt, 40, ("random", 2), stream=stream)
        assert_caught(reply, right_tokens=3)

    def test_an_overflow_is_cured_and_the_graphs_come_back(self, server):
        (before,) = server.probe("count_live_graphs")
        check(server, prompts=[TRAPPED])
        assert '{"stream": ' in server.log
        wait_for_full_speed(server)
        check_in_graphs(server, prompts=[*PROMPTS, TRAPPED])
        assert server.probe("count_live_graphs") == [before]


def test_a_zeroer_that_cannot_launch_is_dropped(checkpoints):
    """Or vllm-ascend, which would have had none, would launch it in its warm-up."""
    flags = ("--enforce-eager", "--no-audit")
    flags += ("--worker-extension-cls=tests.support.failing_zeroer.Device",)
    with serve(wide_heads(checkpoints, "qwen3"), *flags) as server:
        check(server, prompts=PROMPTS[1:])
        assert "cannot zero the blocks" in server.log


def test_with_the_guards_off_both_give_token_0(checkpoints):
    with serve(rare_stream(checkpoints), "--guards=off") as server:
        assert server.complete(TRAPPED, 3).text == "!!!"
        server.probe("corrupt_cache", skip=1)
        assert server.complete(PROMPTS[1], 4).text.endswith("!!!")


@pytest.mark.parametrize(
    "scheme", [Scheme("awq"), Scheme("gptq", act_order=True)], ids=["awq", "gptq"]
)
def test_integer_weights(checkpoints, tmp_path, scheme):
    model, reference = write_quantized(
        wide_heads(checkpoints, "qwen3"), tmp_path, scheme
    )
    with serve(model) as server:
        check_in_graphs(server, reference)
        assert "Using ascend for int4 weights" in server.log


def test_q4_k_m_with_a_packed_embedding(tmp_path):
    files = GgufFiles(tmp_path)
    path = files.quantized("qwen3", "Q4_K_M")
    with serve(path) as server:
        check_in_graphs(server, files.dequantized("qwen3", path))


def test_its_own_w8a8(checkpoints, tmp_path):
    model, reference = write_w8a8(wide_heads(checkpoints, "qwen3"), tmp_path)
    with serve(model) as server:
        check_in_graphs(server, reference, tolerance=0.25)
        assert server.metric("vllm:guard_enabled") == 6


def test_the_founding_report(checkpoints):
    """Prompts over 4,000 tokens, on two cards, in float16."""
    sizes = ("--max-model-len=4352", "--max-num-batched-tokens=1024")
    with serve(wide_heads(checkpoints, "qwen2"), "-tp=2", *sizes) as server:
        check(server, prompts=[LONG_PROMPT, PROMPTS[1]])
