"""Every API tells the truth about a request that was recovered, failed or ran away."""

import json
import time

import pytest
import requests

from tests.support.commands import run
from tests.support.machines import full
from tests.support.models import TRAP_TOKEN, byte_tokenizer, random_prompt
from tests.support.oracle import reference_logits
from tests.support.overflows import trapped_in
from tests.support.server import PROBE, REPOSITORY, Server

pytestmark = pytest.mark.each_release

LAYER = "model.layers.1.mlp.down_proj"
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
FORMAT = {"type": "json_schema", "name": "a", "schema": SCHEMA}
CHAT_FORMAT = {"response_format": {"type": "json_schema", "json_schema": FORMAT}}
MESSAGES = {"messages": [{"role": "user", "content": "Go."}], "max_tokens": 300}
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
# For each route: a body, a grammar, and its words for output that was cut short.
ROUTES = {
    "/v1/completions": (
        {"prompt": "Go.", "max_tokens": 300},
        CHAT_FORMAT,
        '"finish_reason":"repetition"',
    ),
    "/v1/chat/completions": (MESSAGES, CHAT_FORMAT, '"finish_reason":"repetition"'),
    "/v1/responses": (
        {"input": "Go.", "max_output_tokens": 300},
        {"text": {"format": FORMAT}},
        '"status":"incomplete"',
    ),
    "/v1/messages": (
        MESSAGES,
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        '"stop_reason":"max_tokens"',
    ),
}
UNSTREAMED = {
    "/v1/chat/completions/batch": {"messages": [MESSAGES["messages"]], "max_tokens": 3},
    "/inference/v1/generate": {
        "token_ids": [1, 2],
        "sampling_params": {"max_tokens": 3},
    },
    "/v1/completions": {
        "prompt": "Go.",
        "max_tokens": 3,
        "use_beam_search": True,
        "n": 2,
    },
    "/generative_scoring": {"query": "a", "items": ["b"], "label_token_ids": [1, 2]},
}
each_route = pytest.mark.parametrize("route", ROUTES)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


def ask(server, route, stream, tokens=None, **options):
    body = {
        k: tokens if tokens and v == 300 else v for k, v in ROUTES[route][0].items()
    }
    return server.post(route, **body, stream=stream, **{"temperature": 0} | options)


def texts(reply):
    lines = (line.removeprefix("data: ") for line in reply.text.splitlines())
    found = []
    for line in lines:
        if line.startswith("{"):
            json.loads(line, object_hook=found.append)
    kinds = ("text", "content", "delta")
    return "".join(v for x in found for k in kinds if type(v := x.get(k)) is str)


class TestOverHttp:
    @pytest.fixture(scope="class")
    def server(self, checkpoints):
        flags = ("--dtype=float32", "--chat-template", TEMPLATE, *PROBE)
        flags += ("--enable-scale-out",)
        env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
        with Server(checkpoints.tiny("qwen3"), *flags, env=env) as server:
            yield server

    @pytest.fixture(autouse=True)
    def repair(self, server):
        yield
        server.probe("repair")

    @each_route
    @streamed_or_not
    def test_recovered(self, server, route, stream):
        healthy = ask(server, route, stream, 8)
        before = server.metric("vllm:guard_recomputations_total")
        server.probe("corrupt_layer", name=LAYER, skip=3)
        recovered = ask(server, route, stream, 8)
        assert texts(recovered) == texts(healthy) != ""
        assert server.metric("vllm:guard_recomputations_total") == before + 1

    @each_route
    @streamed_or_not
    def test_failed(self, server, route, stream):
        server.probe("corrupt_layer", name=LAYER, skip=3, times=99)
        tracebacks = server.log.count("Traceback")
        reply = ask(server, route, stream)
        assert reply.status_code == (200 if stream else 500)
        last = reply.text.replace("data: [DONE]", "").strip().splitlines()[-1]
        assert LAYER in last
        if stream and route == "/v1/responses":
            event = json.loads(last.removeprefix("data: "))
            assert event["type"] == "response.failed"
            assert event["sequence_number"] == reply.text.count("data: ") - 1
        if route != "/v1/messages":  # where vLLM logs one for any error
            assert server.log.count("Traceback") == tracebacks

    @each_route
    @streamed_or_not
    def test_runaway(self, server, route, stream):
        _, grammar, cut_short = ROUTES[route]
        server.probe("favour_token", token=byte_tokenizer().encode(" ")[0])
        before = server.metric("vllm:guard_runaway_requests_total")
        reply = ask(server, route, stream, **grammar)
        assert cut_short in reply.text
        assert "completed" not in reply.text
        assert server.metric("vllm:guard_runaway_requests_total") == before + 1

    @pytest.mark.parametrize("route", UNSTREAMED)
    def test_routes_with_no_stream(self, server, route):
        server.probe("corrupt_layer", name=LAYER)
        assert server.post(route, **UNSTREAMED[route]).ok
        server.probe("corrupt_layer", name=LAYER, times=99)
        reply = server.post(route, **UNSTREAMED[route])
        assert (reply.status_code, LAYER in reply.text) == (500, True)

    @streamed_or_not
    def test_a_background_response_that_fails(self, server, stream):
        server.probe("corrupt_layer", name=LAYER, times=99)
        text = ask(server, "/v1/responses", stream, background=True).text
        url = f"{server.url}/v1/responses/resp_" + text.split('"resp_')[1].split('"')[0]
        while (stored := requests.get(url).json())["status"] in (
            "queued",
            "in_progress",
        ):
            time.sleep(0.1)
        assert stored["status"] == "failed"
        assert LAYER in stored["error"]["message"]

    @pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
    @pytest.mark.parametrize(
        ("options", "field"),
        [
            ({"top_k": 2**64, "temperature": 1}, "top_k"),  # greedy ones ignore it
            ({"stop": ["\ud800"]}, "stop"),
            ({"bad_words": ["a\udfff"]}, "bad_words"),
            ({"request_id": "\ud800"}, "request_id"),
            ({"cache_salt": "\ud800"}, "cache_salt"),
            ({"stop_token_ids": [2**70]}, "stop_token_ids"),
            ({"vllm_xargs": {"a": -(2**70)}}, "extra_args"),
            ({"structured_outputs": {"regex": "\ud800"}}, "structured_outputs"),
            ({"structured_outputs": {"choice": ["\ud800"]}}, "structured_outputs"),
            ({"temperature": float("nan")}, "temperature"),
            ({"logit_bias": {"3": float("nan")}}, "logit_bias"),
            ({"use_beam_search": True, "structured_outputs": {"regex": "a"}}, "Beam"),
            ({"use_beam_search": True, **CHAT_FORMAT}, "Beam"),
        ],
        ids=ascii,
    )
    def test_an_odd_value_is_a_400_that_names_it(self, server, route, options, field):
        reply = ask(server, route, False, 2, **options)
        assert (reply.status_code, field in reply.text) == (400, True), reply.text


@full
@pytest.mark.parametrize("flags", [(), ("--no-headroom",)])
def test_prompt_logprobs_are_cured_or_an_error(checkpoints, flags):
    def in_the_last_layer(model):
        """So that no later token sees it."""
        first, last = model.model.layers
        first.mlp.up_proj.weight.data[:, 0] = first.mlp.down_proj.weight.data[0] = 0
        last.self_attn.o_proj.weight.data[0] = 0
        last.mlp.up_proj.weight.data[:, 0] = 30_000
        last.mlp.down_proj.weight.data *= 2**-12

    model = trapped_in(checkpoints, "mlp.up_proj", in_the_last_layer)
    prompt = [*random_prompt(4, seed=0), TRAP_TOKEN, 1, 2]
    logprobs = reference_logits(model, prompt[:1], prompt[1:]).log_softmax(-1)
    with Server(model, "--dtype=float16", *flags) as server:
        assert server.complete(prompt).token_ids
        for stream in (True, False):
            options = {"echo": True, "logprobs": 1, "max_tokens": 1, "stream": stream}
            reply = server.post("/v1/completions", prompt=prompt, **options)
            assert (
                "in the prompt" in reply.text and "layers.1.mlp" in reply.text
            ) == bool(flags)
        if not flags:
            served = reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:-1]
            assert served == pytest.approx(
                logprobs[range(6), prompt[1:]].tolist(), abs=0.05
            )


@full
@pytest.mark.parametrize("runner", ["generate", "embed", "classify"])
def test_the_llm_class(checkpoints, runner):
    arguments = ["-m", "tests.support.llm_calls", checkpoints.tiny("qwen3"), runner]
    result = run("python", *arguments, PYTHONPATH=REPOSITORY, OMP_NUM_THREADS=1)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
