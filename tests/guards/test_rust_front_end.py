"""What protects the engine holds behind a front end that has none of our code."""

import pytest

from tests.guards.test_apis import CHAT_FORMAT, LAYER
from tests.guards.test_readiness import before_a_gelu
from tests.support import overflows
from tests.support.machines import SMALL, full
from tests.support.models import SMOLLM2
from tests.support.server import PROBE, Server, startup_error

pytestmark = full
RUST = {"VLLM_USE_RUST_FRONTEND": "1"}
MANY = range(1100)


def test_a_model_that_can_answer_nothing_is_refused(checkpoints):
    model = overflows.overflowing(checkpoints, "gpt2", before_a_gelu)
    log = startup_error(model, "--dtype=float16", env=RUST)
    assert "even harmless prompts fail" in log
    assert "inf in the output of transformer.h.1.mlp.c_fc" in log


class TestServing:
    @pytest.fixture(scope="class")
    def server(self):
        with Server(SMOLLM2, *SMALL, *PROBE, "--max-model-len=512", env=RUST) as server:
            yield server

    def ask(self, server, **options):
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
            ({"stop_token_ids": list(MANY[10:138]), "min_tokens": 2}, "stop_token_ids"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_a_request_that_would_stop_the_engine(self, server, options, field):
        reply = self.ask(server, **options)
        assert (reply.status_code, field in reply.text) == (400, True), reply.text
        assert self.ask(server).ok

    def test_recovered(self, server):
        healthy = self.ask(server).json()["choices"][0]["text"]
        server.probe("corrupt_layer", name=LAYER, skip=3)
        assert self.ask(server).json()["choices"][0]["text"] == healthy
        assert "Recovery recomputes" in server.log
        server.probe("repair")

    def test_failed(self, server):
        server.probe("corrupt_layer", name=LAYER, times=99)
        assert self.ask(server).status_code == 500
        assert LAYER in server.log.rpartition("The sentinel fails")[2]
        server.probe("repair")

    def test_runaway(self, server):
        server.probe("favour_token", token=216)  # a space
        reply = self.ask(server, max_tokens=300, **CHAT_FORMAT)
        server.probe("repair")
        assert reply.json()["choices"][0]["finish_reason"] == "repetition"
