"""Class I: output that cannot end is ended, and repetition that can is left alone."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.models import byte_tokenizer
from tests.support.server import PROBE, Server

FLAGS = ("--max-model-len", 1024, *PROBE)
SPACE, NEWLINE, BANG = byte_tokenizer().encode(" \n!")
TEXT = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
ENDLESS = {
    "whitespace": {"logit_bias": {SPACE: 50, NEWLINE: 50}},
    "repeated_token": {"logit_bias": {BANG: 50, SPACE: -50, NEWLINE: -50}},
}
ENDLESS["repeated_token"]["structured_outputs"] = {"json": {"type": "string"}}
ENDLESS["whitespace"]["structured_outputs"] = {"json": TEXT}


def legitimate():
    """Each is a prompt, a constraint, and an answer that the model is made to give."""

    def string(text, schema=None, prompt="Go."):
        return prompt, {"json": schema or {"type": "string"}}, json.dumps(text)

    array = {"json": {"type": "array"}}
    for mark in "-=_*#.~!0":
        yield from (string(mark * length) for length in (80, 200, 400))
    for item in (0, 0.0, None, False, "", [], {}):
        yield "Go.", array, json.dumps([item] * 90, separators=(",", ":"))
    for word in ("no ", "ha", "echo\n", "| 0 ", "|---"):
        yield string(word * 100, prompt="Say it 100 times.")
    for indent in (4, 40, 120):
        yield "Go.", array, json.dumps([[1, 2]], indent=indent)
    yield string("a" * 700, prompt="Write the letter a 700 times.")
    yield string("-" * 600, prompt="Draw a rule of 600 dashes.")
    yield string(" " * 300 + "x", prompt="Indent x by 300 spaces.")
    yield string("x" * 600, {"type": "string", "maxLength": 600})
    yield "Go.", {"regex": "0{700}1"}, "0" * 700 + "1"
    yield "Go.", {"regex": "a {300}b"}, "a" + " " * 300 + "b"
    yield "=" * 300 + " Copy that.", {"regex": "=+x"}, "=" * 300 + "x"
    yield "Go.", None, " " * 600 + "x"
    yield "Go.", None, "!" * 700


class TestGuarded:
    @pytest.fixture(scope="class")
    def server(self, checkpoints):
        with Server(checkpoints.tiny("qwen3"), *FLAGS) as server:
            yield server

    def test_endless_output_ends_early_unless_the_request_opts_out(self, server):
        ways_out = [{"ignore_eos": True}, {"min_tokens": 1}]
        ways_out.append({"repetition_detection": {"max_pattern_size": 0}})
        with ThreadPoolExecutor(8) as pool:
            runs = {
                cause: [
                    pool.submit(server.complete, "Go.", 560, **options, **way)
                    for way in ({}, *ways_out)
                ]
                for cause, options in ENDLESS.items()
            }
        for cause, (ended, *opted_out) in runs.items():
            choice = ended.result()
            assert choice.finish_reason == "repetition"
            assert choice.stop_reason == f"runaway_{cause}"
            assert len(choice.token_ids) < 540
            assert server.metric("vllm:guard_runaway_requests_total", cause=cause) == 1
            assert {run.result().finish_reason for run in opted_out} == {"length"}

    def test_a_request_can_forbid_whitespace(self, server):
        options = ENDLESS["whitespace"] | {
            "structured_outputs": {"json": TEXT, "disable_any_whitespace": True}
        }
        assert server.complete("Go.", 6, **options).text == '{"a":"'

    @pytest.mark.full
    def test_legitimate_repetition_is_never_cut(self, server):
        cases = list(legitimate())
        assert len(cases) >= 50
        scripts = {
            f"script{i}x": [*byte_tokenizer().encode(answer), 256]
            for i, (*_, answer) in enumerate(cases)
        }
        server.probe("follow_scripts", scripts=scripts)

        def answer(case, name):
            prompt, constraint, _ = case
            options = {"structured_outputs": constraint, "request_id": name}
            return server.complete(prompt, 1020 - len(prompt), **options)

        with ThreadPoolExecutor(len(cases)) as pool:
            choices = list(pool.map(answer, cases, scripts))
        server.probe("repair")
        assert [choice.text for choice in choices] == [case[2] for case in cases]
        assert {choice.finish_reason for choice in choices} == {"stop"}

    @pytest.mark.parametrize(
        ("constraint", "named"),
        [
            ({"regex": "(unclosed"}, "regex"),
            ({"json": {"$ref": "#"}}, "does not compile"),
            ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
            ({"json": '{"items":' * 70 + "{}" + "}" * 70}, "64 levels"),
        ],
    )
    def test_a_bad_grammar_gets_a_quick_400(self, server, constraint, named):
        started = time.monotonic()
        with pytest.raises(openai.BadRequestError, match=named):
            server.complete("Go.", structured_outputs=constraint)
        assert time.monotonic() - started < 10

    def test_a_slow_grammar_holds_up_no_other(self, server):
        server.probe("stall_grammars", seconds=5)
        with ThreadPoolExecutor() as pool:
            slow = pool.submit(
                server.complete,
                "Go.",
                structured_outputs={"grammar": 'root ::= "slow"'},
            )
            time.sleep(1)
            assert server.complete("Go.", structured_outputs={"regex": "q"}).text == "q"
            assert not slow.done()
        server.probe("repair")
        assert slow.result().text == "slow"


@pytest.mark.full
def test_observing_lets_it_run_to_the_limit(checkpoints):
    with Server(checkpoints.tiny("qwen3"), *FLAGS, "--guards", "observe") as server:
        for options in ENDLESS.values():
            assert server.complete("Go.", 600, **options).finish_reason == "length"
        assert server.metric("vllm:guard_runaway_requests_total") == 2
