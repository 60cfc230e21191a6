"""Real checkpoints through HTTP, against Transformers."""

import json

import pytest

from tests.support.models import DISTILGPT2, SMOLLM2
from tests.support.oracle import assert_greedy
from tests.support.server import PROBE, Server

LONG_PROMPT = " ".join(
    f"On day {day} the ferry carried {day * 37 % 90} passengers to the island."
    for day in range(1, 61)
)
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Three things to pack for a winter hike are",
    "A",
    LONG_PROMPT,
]


def check_concurrent_answers(server, dtype, tolerance=None):
    choices = server.complete_together(PROMPTS, 16, logprobs=0, ignore_eos=True)
    assert len(choices[-1].prompt_token_ids) > 700
    for choice in choices:
        assert_greedy(server.model, choice, dtype, tolerance)


@pytest.mark.parametrize(
    ("model", "dtype", "tolerance"),
    [
        pytest.param(SMOLLM2, "float16", None, marks=pytest.mark.full),
        pytest.param(SMOLLM2, "float32", None, marks=pytest.mark.full),
        (DISTILGPT2, "float32", None),
        # GPT-2's logits lie near -100, where these types step by 0.06 and 0.5.
        pytest.param(DISTILGPT2, "float16", 0.15, marks=pytest.mark.full),
        pytest.param(DISTILGPT2, "bfloat16", 1.0, marks=pytest.mark.full),
    ],
)
def test_greedy_tokens_match_transformers(model, dtype, tolerance):
    flags = ("--dtype", dtype, "--max-num-batched-tokens", 256, *PROBE)
    with Server(model, *flags) as server:
        check_concurrent_answers(server, dtype, tolerance)
        assert server.probe("activation_dtypes") == [[f"torch.{dtype}"]]


class TestWithNoFlags:
    """The README's first command."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        with Server(SMOLLM2, fresh=True) as server:
            yield server

    def chat(self, server, question, **parameters):
        return server.client.chat.completions.create(
            model=SMOLLM2,
            messages=[{"role": "user", "content": question}],
            **{"temperature": 0, "max_tokens": 40, **parameters},
        )

    def test_greedy_tokens_match_transformers(self, server):
        check_concurrent_answers(server, "bfloat16")

    def test_every_guard_is_on_and_the_first_kernels_pass(self, server):
        assert "The audit passes" in server.log
        assert "engine again" not in server.log
        assert server.metric("vllm:guard_enabled") == 6

    def test_chat_streams_the_same_answer(self, server):
        # Without the last sentence, ending and going on are a near tie in bfloat16.
        question = "What is the capital of France? Answer in one word."
        whole = self.chat(server, question).choices[0]
        chunks = self.chat(server, question, stream=True)
        assert "Paris" in whole.message.content
        assert whole.finish_reason == "stop"
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert streamed == whole.message.content

    def test_a_repeated_prompt_hits_the_prefix_cache(self, server):
        prompt = "Ferry log. " + LONG_PROMPT
        server.complete(prompt, 1)
        hits = server.metric("vllm:prefix_cache_hits_total")
        assert_greedy(SMOLLM2, server.complete(prompt, logprobs=0), "bfloat16")
        assert server.metric("vllm:prefix_cache_hits_total") - hits > 700

    def test_json_schema_is_followed(self, server):
        schema = {
            "type": "object",
            "properties": {
                "city": {"enum": ["Paris", "Oslo"]},
                "big": {"type": "boolean"},
            },
            "required": ["city", "big"],
            "additionalProperties": False,
        }
        reply = self.chat(
            server,
            "Describe the capital of France in JSON.",
            response_format={
                "type": "json_schema",
                "json_schema": {"name": "capital", "schema": schema},
            },
        )
        answer = json.loads(reply.choices[0].message.content)
        assert answer["city"] == "Paris"
        assert isinstance(answer["big"], bool)

    def test_the_log_names_the_hardware_and_the_guard(self, server):
        assert "Serving on cpu: no accelerator was found" in server.log
        assert "sentinel on, recovery on" in server.log
        assert "Unknown vLLM environment variable" not in server.log
