"""The sentinel through HTTP, each fault shown first with the sentinel off."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.models import TRAP_TOKEN, byte_tokenizer, random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import PROBE, Server

FLAGS = ("--dtype", "float16", "--max-num-batched-tokens", 64, "--max-num-seqs", 16)
FLAGS += ("--block-size", 16, "--num-gpu-blocks-override", 200, "--no-headroom", *PROBE)
NGRAM = json.dumps(
    {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
)

HEALTHY = random_prompt(40, seed=0)
TRAPPED = [*HEALTHY, TRAP_TOKEN, *random_prompt(100, seed=1)]
A, B = byte_tokenizer().encode("ab")
ROWS = {
    "greedy": {},
    "random": {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "seed": 5},
    "grammar": {"structured_outputs": {"regex": "[!ab]{40}"}},
}
EMPTYING = {
    "bad_words": {"allowed_token_ids": [A], "bad_words": ["a"]},
    "repetition_penalty": {"repetition_penalty": 1e-40},
    "structured_outputs": {
        "allowed_token_ids": [A],
        "structured_outputs": {"regex": "b+"},
    },
}


def reads_per_step(server):
    server.probe("start_counting_reads")
    for parameters in ROWS.values():
        server.complete(HEALTHY, 6, **parameters)
    (counts,) = server.probe("stop_counting_reads")
    return {
        kind: counts.get(kind, 0) / counts["steps"] for kind in ("waiting", "queued")
    }


@pytest.fixture(scope="module")
def unguarded(checkpoints):
    """What a server with no sentinel does, recorded so that the server can end."""
    flags = (*FLAGS, "--no-async-scheduling", "--no-sentinel")
    with Server(checkpoints.trapped(), *flags) as server:
        seen = {"reads": reads_per_step(server)}
        seen["emptied"] = server.complete(HEALTHY, **EMPTYING["bad_words"]).text
        server.probe("poison_cache")
        seen["poisoned"] = [server.complete(HEALTHY).text for _ in range(2)]
        seen["overflow"] = server.complete(TRAPPED[1:], 30).text
        return seen


class TestSentinelOff:
    def test_an_overflow_gives_token_0_with_http_200(self, unguarded):
        assert unguarded["overflow"] == "!" * 30

    def test_parameters_that_empty_the_row_give_token_0(self, unguarded):
        assert unguarded["emptied"] == "!" * 8

    def test_a_poisoned_prefix_fails_every_retry(self, unguarded):
        assert unguarded["poisoned"] == ["!" * 8] * 2


@pytest.fixture(
    scope="class",
    params=[
        pytest.param(("--async-scheduling",), id="async"),
        pytest.param(("--no-async-scheduling",), id="sync"),
        pytest.param(
            ("--async-scheduling", "-sc", NGRAM),
            id="async-ngram",
            marks=pytest.mark.full,
        ),
        pytest.param(
            ("--no-async-scheduling", "-sc", NGRAM),
            id="sync-ngram",
            marks=pytest.mark.full,
        ),
        pytest.param(("-tp", 2), id="tensor-parallel", marks=pytest.mark.full),
    ],
)
def server(request, checkpoints, unguarded):
    with Server(checkpoints.trapped(), *FLAGS, *request.param) as server:
        server.mode = request.param
        yield server
        assert server.healthy()


@pytest.fixture
def corrupt(server):
    """Corrupts the logits behind one request's nth token, and returns its id."""

    def corrupt(prompt, token_number, value, columns=None, times=1000):
        request_id = uuid.uuid4().hex
        position = len(prompt) + token_number - 2
        server.probe(
            "corrupt_logits",
            request_id=request_id,
            position=position,
            value=value,
            columns=columns,
            times=times,
        )
        return request_id

    yield corrupt
    server.probe("stop_corrupting")


class TestSentinelOn:
    @pytest.mark.parametrize("row", ROWS)
    def test_an_overflow_is_a_named_error(self, server, row):
        failed = server.metric("vllm:guard_failed_requests_total", cause="nan")
        with pytest.raises(openai.InternalServerError, match=r"NaN.*float16") as error:
            server.complete(TRAPPED, **ROWS[row])
        assert error.value.status_code == 500
        assert (
            server.metric("vllm:guard_failed_requests_total", cause="nan") == failed + 1
        )

    @pytest.mark.parametrize("name", EMPTYING)
    def test_parameters_that_empty_the_row_are_a_400(self, server, name):
        evicted = server.metric("vllm:guard_evicted_blocks_total")
        with pytest.raises(openai.BadRequestError, match=f"{name}.*leave no token"):
            server.complete(HEALTHY, **EMPTYING[name])
        assert server.metric("vllm:guard_evicted_blocks_total") == evicted

    @pytest.mark.parametrize("row", ROWS)
    @pytest.mark.parametrize(
        ("value", "columns", "named"),
        [
            ("nan", None, "NaN"),
            ("nan", [200], "NaN"),
            ("inf", [200], r"\+inf"),
            ("-inf", None, "-inf for every token"),
        ],
    )
    def test_a_stream_ends_in_an_error_after_its_good_tokens(
        self, server, corrupt, row, value, columns, named
    ):
        # Two tokens only, so that n-gram speculation always has a draft.
        parameters = {"logit_bias": {A: 30, B: 30}, **ROWS[row]}
        good = server.complete(HEALTHY, 20, **parameters).token_ids
        request_id = corrupt(HEALTHY, 13, value, columns)
        chunks = server.request(
            HEALTHY, 20, stream=True, request_id=request_id, **parameters
        )
        received = []
        with pytest.raises(openai.APIError, match=f"model's logits.*{named}"):
            received.extend(t for chunk in chunks for t in chunk.choices[0].token_ids)
        assert 0 < len(received) <= 12
        assert received == good[: len(received)]

    def test_neighbours_finish_with_right_answers(self, server, corrupt):
        neighbours = [HEALTHY, HEALTHY[:20] * 3, random_prompt(90, seed=2)]
        victim = corrupt(HEALTHY, 9, "nan")
        with ThreadPoolExecutor() as pool:
            answers = pool.submit(
                server.complete_together, neighbours, 80, logprobs=0, ignore_eos=True
            )
            failures = [
                pool.submit(server.complete, TRAPPED),
                pool.submit(server.complete, HEALTHY, 30, request_id=victim),
                pool.submit(server.complete, HEALTHY, **EMPTYING["bad_words"]),
            ]
        assert [f.exception().status_code for f in failures] == [500, 500, 400]
        for choice in answers.result():
            assert_greedy(server.model, choice, "float16")
        assert server.metric("vllm:kv_cache_usage_perc") == 0

    @pytest.mark.parametrize("row", ROWS)
    @pytest.mark.parametrize("token_number", [1, 7, 20])
    def test_a_passing_fault_is_recomputed(self, server, corrupt, row, token_number):
        parameters = {"ignore_eos": True, "presence_penalty": 0.3, **ROWS[row]}
        good = server.complete(HEALTHY, 20, **parameters).token_ids
        request_id = corrupt(HEALTHY, token_number, "nan", times=1)
        again = server.complete(HEALTHY, 20, request_id=request_id, **parameters)
        assert again.token_ids == good
        if "-sc" not in server.mode:  # there, the fault may hit a rejected draft
            assert f"recomputes request 'cmpl-{request_id}" in server.log

    def test_a_neighbour_survives_a_prefix_that_the_victim_poisons(self, server):
        # In one batch, the neighbours take the victim's blocks while it computes them.
        prefix = random_prompt(40, seed=4)
        with ThreadPoolExecutor(8) as pool:
            pairs = [
                (
                    pool.submit(server.complete, [first, *prefix, TRAP_TOKEN]),
                    pool.submit(server.complete, [first, *prefix], logprobs=0),
                )
                for first in range(1, 13)
            ]
        for victim, neighbour in pairs:
            assert victim.exception().status_code == 500
            assert_greedy(server.model, neighbour.result(), "float16")

    def test_a_poisoned_prefix_is_evicted(self, server):
        prompt = random_prompt(70, seed=3)
        server.complete(prompt)
        server.probe("poison_cache")
        recomputed = server.metric("vllm:guard_recomputations_total")
        for _ in range(2):
            assert_greedy(server.model, server.complete(prompt, logprobs=0), "float16")
            assert server.metric("vllm:guard_recomputations_total") == recomputed + 1
        server.probe("clear_cache")
        server.reset_prefix_cache()

    def test_a_failed_request_leaves_no_nan_in_the_cache(self, server):
        with pytest.raises(openai.InternalServerError):
            server.complete(TRAPPED)
        server.complete(HEALTHY)
        assert not any(server.probe("count_poisoned_blocks"))

    def test_a_user_who_asks_for_token_0_gets_it(self, server):
        assert server.complete(HEALTHY, 30, logit_bias={0: 100}).text == "!" * 30

    def test_an_empty_row_after_a_rejected_draft_is_not_a_fault(self, server):
        # Drafts repeat the prompt's "abab", and "ab" would leave no token to follow.
        prompt = byte_tokenizer().encode("ab" * 10)
        choice = server.complete(
            prompt,
            12,
            allowed_token_ids=[A, B],
            logit_bias={A: 50},
            bad_words=["aba", "abb"],
        )
        assert choice.text == "a" * 12
        if "-sc" in server.mode:
            assert server.metric("vllm:spec_decode_num_draft_tokens_total") > 0

    def test_it_adds_no_wait_for_the_device(self, server, unguarded):
        if server.mode != ("--no-async-scheduling",):
            pytest.skip("the steps must be the same as on the unguarded server")
        reads = reads_per_step(server)
        assert reads["waiting"] == unguarded["reads"]["waiting"]
        # The flags join the copies that vLLM queues behind its one event.
        assert reads["queued"] == unguarded["reads"]["queued"] + 1


@pytest.mark.full
def test_observing_counts_the_fault_and_changes_nothing(checkpoints):
    with Server(checkpoints.trapped(), *FLAGS, "--guards", "observe") as server:
        assert server.complete(TRAPPED).text == "!" * 8
        assert server.metric("vllm:guard_flagged_tokens_total", cause="nan") == 8
        assert server.metric("vllm:guard_failed_requests_total") == 0
        assert server.log.count("The sentinel would stop request") == 1


@pytest.mark.full
def test_without_recovery_a_poisoned_prefix_fails_only_once(checkpoints):
    with Server(checkpoints.trapped(), *FLAGS, "--no-recovery") as server:
        server.complete(HEALTHY)
        server.probe("poison_cache")
        with pytest.raises(openai.InternalServerError, match="NaN"):
            server.complete(HEALTHY)
        assert_greedy(server.model, server.complete(HEALTHY, logprobs=0), "float16")
