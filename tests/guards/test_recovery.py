"""Classes C to F through HTTP: each fault with the guards off, and then on."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import overflows
from tests.support.models import TRAP_TOKEN, random_prompt
from tests.support.oracle import assert_greedy
from tests.support.overflows import trapped_in
from tests.support.server import PROBE, Server

full = pytest.mark.full
FLAGS = ("--max-num-batched-tokens", 64, "--max-num-seqs", 16, "--block-size", 16)
FLAGS += ("--num-gpu-blocks-override", 300, *PROBE)
HALF = ("--dtype", "float16")
HEALTHY = random_prompt(47, seed=0)  # its second new token starts a block
TRAPPED = [*HEALTHY, TRAP_TOKEN, *random_prompt(100, seed=1)]
DOWN = "model.layers.0.mlp.down_proj"
FAULTS = {
    "stale memory": [("fill_cache_with_nan", {}), ("read_past_the_end", {})],
    "a race": [("corrupt_layer", {"name": DOWN, "skip": 3})],
    "an unguarded formula": [("use_textbook_tanh", {})],
}


def huge_capped_scores(model):
    overflows.scale(model, r"layers\.1\.self_attn\.q_proj", 4096)


def answer_under(server, fault):
    server.reset_prefix_cache()
    for method, arguments in FAULTS[fault]:
        server.probe(method, **arguments)
    try:
        return server.complete(HEALTHY, 20, logprobs=0 if server.guarded else None)
    finally:
        server.probe("repair")
        server.probe("clear_cache")
        server.reset_prefix_cache()


class TestFaultyDevice:
    @pytest.fixture(scope="class")
    def model(self, checkpoints):
        return overflows.overflowing(checkpoints, "gemma2", huge_capped_scores)

    @pytest.fixture(scope="class")
    def unguarded(self, model):
        with Server(model, *FLAGS, "--dtype", "float32", "--guards", "off") as server:
            server.guarded = False
            return {fault: answer_under(server, fault).text for fault in FAULTS}

    @pytest.fixture(scope="class")
    def server(self, model, unguarded):
        with Server(model, *FLAGS, "--dtype", "float32") as server:
            server.guarded = True
            yield server

    @pytest.mark.parametrize("fault", FAULTS)
    def test_with_the_guards_off_it_gives_token_0(self, unguarded, fault):
        assert unguarded[fault].endswith("!" * 16)

    @pytest.mark.parametrize("fault", ["stale memory", "a race"])
    def test_recomputing_cures_it(self, server, fault):
        before = server.metric("vllm:guard_recomputations_total")
        assert_greedy(server.model, answer_under(server, fault), "float32")
        assert server.metric("vllm:guard_recomputations_total") == before + 1

    def test_a_kernel_that_is_always_wrong_is_named(self, server):
        named = (
            r"nan in the output of model.layers.1.self_attn.attn \(kernel TORCH_PAGED"
        )
        with pytest.raises(openai.InternalServerError, match=named):
            answer_under(server, "an unguarded formula")
        # With a sound tanh, the same scores are no trouble.
        assert_greedy(server.model, server.complete(HEALTHY, logprobs=0), "float32")

    def test_a_repeated_poisonous_prompt_is_not_traced_again(self, server):
        prompt, traces = "a secret prompt", server.metric("vllm:guard_traces_total")
        recomputed = server.metric("vllm:guard_recomputations_total")
        server.probe("corrupt_layer", name=DOWN, times=10**6)
        for _ in range(10):
            with pytest.raises(openai.InternalServerError, match=DOWN):
                server.complete(prompt)
        server.probe("repair")
        assert server.metric("vllm:guard_traces_total") == traces + 2
        assert server.metric("vllm:guard_recomputations_total") == recomputed + 12
        assert "secret" not in server.log


@pytest.mark.parametrize(
    ("tensor", "flags"),
    [
        ("self_attn.v_proj", ()),
        ("mlp.up_proj", ("--no-async-scheduling",)),
        pytest.param("self_attn.v_proj", ("-tp", 2), marks=full),
        pytest.param("mlp.up_proj", ("-pp", 2), marks=full),
        pytest.param("mlp.up_proj", ("-cc.mode=3",), marks=full),
    ],
)
def test_a_rare_word_is_cured_while_serving(checkpoints, tensor, flags):
    with Server(trapped_in(checkpoints, tensor), *FLAGS, *HALF, *flags) as server:
        assert "room to spare" in server.log
        neighbours = [HEALTHY, HEALTHY[:20] * 3, random_prompt(90, seed=2)]
        seeded = {
            "temperature": 0.8,
            "seed": 5,
            "structured_outputs": {"regex": "[ab]{60}"},
        }
        sampled = server.complete(HEALTHY, 60, ignore_eos=True, **seeded).token_ids
        # So the cure has recorded steps to outdate.
        assert "Using replay" in server.log or {"-tp", "-pp", "-cc.mode=3"} & {*flags}
        options = {"logprobs": 0, "ignore_eos": True}
        with ThreadPoolExecutor() as pool:
            beside = pool.submit(server.complete_together, neighbours, 100, **options)
            again = pool.submit(server.complete, HEALTHY, 60, ignore_eos=True, **seeded)
            time.sleep(0.1)
            victims = server.complete_together([TRAPPED, TRAPPED[3:]], 10, **options)
        after = server.complete_together([*neighbours, TRAPPED], 10, **options)
        for choice in [*victims, *beside.result(), *after]:
            assert_greedy(server.model, choice, "float16")
        assert again.result().token_ids == sampled
        assert server.metric("vllm:guard_headroom_rescales_total", cause="request") > 0
        assert server.metric("vllm:guard_failed_requests_total") == 0
        assert server.metric("vllm:kv_cache_usage_perc") == 0
        assert (
            f"inf in the output of model.layers.0.{tensor.split('.')[0]}" in server.log
        )


@full
@pytest.mark.parametrize("flags", [(), ("--no-async-scheduling",)])
def test_200_random_faults_under_load(checkpoints, flags):
    chance = random.Random(0)
    prefixes = [random_prompt(40, seed) for seed in range(3)]

    def client(seed):
        prompt = chance.choice(prefixes) + random_prompt(chance.randrange(80), seed)
        return server.complete(prompt, 12, logprobs=0, ignore_eos=True)

    with Server(checkpoints.tiny("qwen3"), *FLAGS, *HALF, *flags) as server:
        # A round's last request would get every strike, and four at one token are
        # rightly taken for a lasting fault.
        server.probe("strike_at_random", seed=1, count=200, rate=0.2, most_for_one=2)
        answers, strikes = [], {}
        with ThreadPoolExecutor(8) as pool:
            while sum(strikes.values()) < 200:
                answers += pool.map(client, range(len(answers), len(answers) + 32))
                (strikes,) = server.probe("count_strikes")
        for choice in answers:
            assert_greedy(server.model, choice, "float16")
        assert min(strikes.values()) > 50
        assert server.metric("vllm:guard_recomputations_total") > 100
        assert server.metric("vllm:kv_cache_usage_perc") == 0
        server.reset_prefix_cache()
        assert "Successfully reset prefix cache" in server.log  # no block is still held
