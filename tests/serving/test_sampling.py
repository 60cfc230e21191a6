"""Sampling parameters through HTTP, against Transformers' logits and processors."""

import re
from collections import Counter

import openai
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support.models import byte_tokenizer, random_prompt
from tests.support.oracle import assert_greedy, reference_logits
from tests.support.server import Server

PROMPT = random_prompt(20, seed=1)


@pytest.fixture(scope="module")
def server(checkpoints):
    with Server(checkpoints.tiny("llama"), "--dtype", "float32") as server:
        yield server


@pytest.mark.parametrize(
    ("parameters", "warper"),
    [
        ({"top_k": 5}, TopKLogitsWarper(5)),
        ({"top_p": 0.4}, TopPLogitsWarper(0.4)),
        ({"min_p": 0.3}, MinPLogitsWarper(0.3)),
    ],
)
def test_draws_follow_the_filtered_distribution(server, parameters, warper):
    draws = 1000
    reply = server.request(PROMPT, 1, n=draws, temperature=0.4, seed=7, **parameters)
    counts = Counter(choice.token_ids[0] for choice in reply.choices)
    logits = reference_logits(server.model, PROMPT, [0])
    expected = warper(None, TemperatureLogitsWarper(0.4)(None, logits)).softmax(-1)[0]
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    for token, count in counts.items():
        mean = draws * expected[token]
        assert abs(count - mean) < 4 * mean.sqrt()


def test_a_seed_repeats_whatever_else_is_in_the_batch(server):
    parameters = {"temperature": 1.0, "top_p": 0.9, "ignore_eos": True}
    alone = server.complete(PROMPT, 20, seed=3, **parameters)
    prompts = [random_prompt(40, seed=2), PROMPT]
    together = server.complete_together(prompts, 20, seed=3, **parameters)[1]
    assert together.token_ids == alone.token_ids
    assert (
        server.complete(PROMPT, 20, seed=4, **parameters).token_ids != alone.token_ids
    )


def test_penalties(server):
    tokens = server.complete(
        PROMPT,
        60,
        repetition_penalty=1.1,
        frequency_penalty=0.1,
        presence_penalty=-0.4,
        ignore_eos=True,
    ).token_ids
    assert tokens != server.complete(PROMPT, 60, ignore_eos=True).token_ids
    repetition = RepetitionPenaltyLogitsProcessor(1.1)
    for step, row in enumerate(reference_logits(server.model, PROMPT, tokens)):
        row = repetition(torch.tensor([PROMPT + tokens[:step]]), row[None].clone())[0]
        for token, count in Counter(tokens[:step]).items():
            row[token] -= 0.1 * count - 0.4
        assert row.argmax() == tokens[step]


def test_allowed_tokens_bad_words_and_bias(server):
    a, b = byte_tokenizer().encode("ab")
    allowed = {"allowed_token_ids": [a, b], "logit_bias": {a: 50}}
    assert server.complete(PROMPT, 6, **allowed).text == "aaaaaa"
    assert server.complete(PROMPT, 6, bad_words=["aaa"], **allowed).text == "aabaab"


def test_stop_conditions(server):
    eager_to_end = {"logit_bias": {byte_tokenizer().eos_token_id: 100}}
    assert len(server.complete(PROMPT, 9, **eager_to_end).token_ids) == 1
    assert len(server.complete(PROMPT, 9, min_tokens=4, **eager_to_end).token_ids) == 5
    first = server.complete(PROMPT, 1).token_ids
    assert server.complete(PROMPT, 9, stop_token_ids=first).token_ids == first


def test_top_and_prompt_logprobs(server):
    choice = server.complete(
        PROMPT, 3, logprobs=4, prompt_logprobs=0, return_tokens_as_token_ids=True
    )
    assert_greedy(server.model, choice, "float32")
    expected = reference_logits(server.model, PROMPT[:1], PROMPT[1:] + choice.token_ids)
    expected = expected.log_softmax(-1)
    for row, token, served in zip(
        expected, PROMPT[1:], choice.prompt_logprobs[1:], strict=False
    ):
        assert served[str(token)]["logprob"] == pytest.approx(
            row[token].item(), abs=1e-3
        )
    for row, served in zip(expected[-3:], choice.logprobs.top_logprobs, strict=True):
        assert set(served) == {f"token_id:{i}" for i in row.topk(4).indices.tolist()}


@pytest.mark.parametrize("temperature", [0, 1])
def test_regex(server, temperature):
    pattern = r"[a-f]{3}-\d{4}"
    choice = server.complete(
        PROMPT, 20, temperature=temperature, structured_outputs={"regex": pattern}
    )
    assert re.fullmatch(pattern, choice.text)


@pytest.mark.parametrize(
    "parameters",
    [
        {"allowed_token_ids": [5] * 1025},
        {"stop_token_ids": list(range(200)), "min_tokens": 2},
        {"logit_bias": {"99999": 1}},
        {"seed": 2**63},
    ],
    ids=lambda parameters: next(iter(parameters)),
)
def test_a_request_past_a_limit_is_refused_by_name(server, parameters):
    with pytest.raises(openai.BadRequestError, match=next(iter(parameters))):
        server.complete(PROMPT, **parameters)
    assert_greedy(server.model, server.complete(PROMPT), "float32")
