"""What protects the engine holds behind a front end that has none of our code."""

import pytest

from tests.guards.test_apis import (
    LAYER,
    ROUTES,
    TEMPLATE,
    ask,
    streamed_or_not,
    texts,
)
from tests.guards.test_readiness import before_a_gelu
from tests.support import overflows
from tests.support.machines import SMALL, full
from tests.support.models import byte_tokenizer, tiny_model
from tests.support.server import PROBE, Server, startup_error
from tests.support.versions import IS_VLLM_0_35

pytestmark = [full, pytest.mark.each_release]
RUST = {"VLLM_USE_RUST_FRONTEND": "1"}
MANY = range(1100)
# There vLLM 0.35's Rust front end answers 501.
each_route = pytest.mark.parametrize(
    "route", [r for r in ROUTES if not (IS_VLLM_0_35 and r == "/v1/messages")]
)


def test_a_model_that_can_answer_nothing_is_refused(checkpoints):
    model = overflows.overflowing(checkpoints, "gpt2", before_a_gelu)
    log = startup_error(model, "--dtype=float16", env=RUST)
    assert "even harmless prompts fail" in log
    assert "inf in the output of transformer.h.1.mlp.c_fc" in log


class TestServing:
    @pytest.fixture(scope="class")
    def server(self, checkpoints):
        def build():
            return tiny_model("qwen3", vocab_size=1280), byte_tokenizer()

        flags = ("--dtype=float32", "--chat-template", TEMPLATE, *SMALL, *PROBE)
        with Server(checkpoints.save("many tokens", build), *flags, env=RUST) as server:
            yield server

    @pytest.fixture(autouse=True)
    def repair(self, server):
        yield
        server.probe("repair")

    def complete(self, server, **options):
        body = {"prompt": "Once upon", "max_tokens": 8, "temperature": 0} | options
        return server.post("/v1/completions", **body)

    def test_the_start_up_line_says_what_is_lacking(self, server):
        assert "audit on. The Rust front end carries neither" in server.log

    @pytest.mark.parametrize(
        ("options", "field"),
        [
            ({"logit_bias": dict.fromkeys(map(str, MANY), 1)}, "logit_bias"),
            ({"allowed_token_ids": list(MANY)}, "allowed_token_ids"),
            ({"stop_token_ids": list(MANY), "min_tokens": 2}, "stop_token_ids"),
            # The model's own end token makes it one too many.
            (
                {"stop_token_ids": list(MANY[300:428]), "min_tokens": 2},
                "stop_token_ids",
            ),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_a_request_that_would_stop_the_engine(self, server, options, field):
        reply = self.complete(server, **options)
        assert (reply.status_code, field in reply.text) == (400, True), reply.text
        assert self.complete(server).ok

    @each_route
    @streamed_or_not
    def test_recovered(self, server, route, stream):
        healthy = texts(ask(server, route, stream, 8))
        before = server.log.count("Recovery recomputes")
        server.probe("corrupt_layer", name=LAYER, skip=3)
        assert texts(ask(server, route, stream, 8)) == healthy != ""
        assert server.log.count("Recovery recomputes") == before + 1

    @each_route
    @streamed_or_not
    def test_failed(self, server, route, stream):
        before = len(server.log)
        server.probe("corrupt_layer", name=LAYER, skip=3, times=99)
        reply = ask(server, route, stream)
        assert reply.status_code == (200 if stream else 500)
        last = reply.text.replace("data: [DONE]", "").strip().splitlines()[-1]
        is_event = stream and route == "/v1/responses"
        assert ("response.failed" if is_event else "Internal server error") in last
        assert LAYER in server.log[before:].partition("The sentinel fails")[2]

    @each_route
    @streamed_or_not
    def test_runaway(self, server, route, stream):
        _, grammar, cut_short = ROUTES[route]
        server.probe("favour_token", token=byte_tokenizer().encode(" ")[0])
        before = server.log.count("The runaway guard ends")
        reply = ask(server, route, stream, **grammar)
        assert cut_short.replace("repetition", "length") in reply.text
        assert server.log.count("The runaway guard ends") == before + 1
