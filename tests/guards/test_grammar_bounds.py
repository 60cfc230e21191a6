"""No grammar stalls a neighbour or exhausts memory. The server runs under a cap."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise

import psutil
import pytest
import requests

from tests.support.machines import full
from tests.support.models import SMOLLM2
from tests.support.server import Server

pytestmark = full
GIB = 1 << 30
ENDLESS = {"type": "array", "minItems": 10**9}
MULTIPLES = {"type": "array", "items": {"type": "integer", "multipleOf": 3}}
NESTED = '(([^"]{0,50}){50}){50}'
# No trial of a few tokens gets this far.
HIDDEN = f'root ::= "{"q9 " * 20}" ["] {NESTED}'
DOUBLING = {
    "$defs": {
        f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(40)
    }
    | {"d40": {"anyOf": [{"minLength": n} for n in range(3)]}},
    "$ref": "#/$defs/d0",
}


def tag(schema):
    structure = {"begin": "<f>", "schema": schema, "end": "</f>"}
    return {"type": "structural_tag", "structures": [structure], "triggers": ["<f"]}


def tool(schema):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    function = {"name": "f", "parameters": parameters, "strict": True}
    return {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
    }


def described_tools(count):
    about = " ".join(["what this parameter means, and when to give it"] * 5)
    fields = {f"p{i}": {"type": "string", "description": about} for i in range(8)}
    parameters = {"type": "object", "properties": fields, "required": list(fields)}
    function = {"description": about, "parameters": parameters, "strict": True}
    return [
        {"type": "function", "function": function | {"name": f"tool_{i}"}}
        for i in range(count)
    ]


def constraint(**kind):
    return {"structured_outputs": kind}


COSTLY = {
    "a billion items": constraint(json=ENDLESS),
    "multiples": constraint(json=MULTIPLES | {"maxItems": 2**31 - 1}),
    "a million multiples": constraint(json=MULTIPLES | {"maxItems": 10**6}),
    "EBNF": constraint(grammar=f"root ::= {NESTED}"),
    "regex": constraint(regex=NESTED),
    "pattern": constraint(json={"type": "string", "pattern": NESTED}),
    "hidden": constraint(grammar=HIDDEN),
    "hidden, four times": constraint(grammar=HIDDEN + " ") | {"n": 4, "temperature": 1},
    "itself": constraint(json={"$ref": "#"}),
}
EITHER_WAY = {
    "in a tool": tool(MULTIPLES | {"maxItems": 2**31 - 1}),
    "a huge enum": constraint(json={"enum": list(range(10**5))}),
    "thousands optional": constraint(
        json={"properties": {str(i): {"type": "string"} for i in range(5000)}}
    ),
    "megabytes": constraint(regex="ab|" * 2_000_000),
    "doubling": constraint(json=DOUBLING),
    "in a tag": {"response_format": tag(ENDLESS)},
    "ambiguous": constraint(grammar='root ::= root root root root | [a-z ] | ""'),
    "Lark": constraint(grammar='start: (("a"~0..900)~900)~900'),
}
ORDINARY = {
    "any length": constraint(json={"type": "array", "maxItems": 2**31 - 1}),
    "long strings": constraint(json={"type": "string", "maxLength": 2**31 - 1}),
    "choices": constraint(choice=[f"item number {i}" for i in range(2000)]),
    "wide": constraint(
        json={"properties": {f"p{i}": {"type": "string"} for i in range(400)}}
    ),
    "501 optional": constraint(
        json={"properties": {f"p{i}": {"type": "boolean"} for i in range(501)}}
    ),
    "a long description": constraint(
        json={"type": "boolean", "description": "word " * 60_000}
    ),
    "128 strict tools": {"tools": described_tools(128), "tool_choice": "auto"},
    "a tool": tool({"type": "string", "maxLength": 200}),
    "a tag": {"response_format": tag({"type": "object"})},
}


class Watched(Server):
    def watch(self):
        reply = ask(self, constraint(regex="ab"))
        assert reply.ok, reply.text
        self.cap_memory()  # only now have all of its processes started
        self.baseline = self.peak = self.memory()
        threading.Thread(target=self._watch, daemon=True).start()

    def memory(self):
        server = psutil.Process(self.process.pid)
        total = server.memory_info().rss
        for child in server.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                parent = child.parent()
                is_fork = child.cmdline() == parent.cmdline()
                shared = parent.memory_info().rss if is_fork else 0
                total += max(0, child.memory_info().rss - shared)
        return total

    def _watch(self):
        with suppress(psutil.NoSuchProcess):
            while self.process.poll() is None:
                self.peak = max(self.peak, self.memory())
                time.sleep(0.05)


def ask(server, options):
    messages = [{"role": "user", "content": "Go."}]
    options = {"messages": messages, "max_tokens": 80, "temperature": 0} | options
    return server.post("/v1/chat/completions", **options)


def beside_a_neighbour(server, options):
    with ThreadPoolExecutor() as pool:
        started = time.monotonic()
        reply, times = pool.submit(ask, server, options), [started]
        while not reply.done():
            with server.request("Once", 1500, ignore_eos=True, stream=True) as chunks:
                for _ in chunks:
                    times.append(time.monotonic())
                    if reply.done():
                        break
    assert max(b - a for a, b in pairwise(times)) < 2
    assert server.peak < server.baseline + GIB
    assert time.monotonic() - started < 40
    return reply.result()


@contextmanager
def serving(backend="auto", **env):
    backend = json.dumps({"backend": backend})
    flags = ("--enable-auto-tool-choice", "--tool-call-parser=hermes")
    flags += (
        "--structured-outputs-config",
        backend,
        "--kv-cache-memory-bytes",
        1 << 27,
    )
    with Watched(
        SMOLLM2, *flags, "--max-model-len=2048", env={"OMP_NUM_THREADS": "1"} | env
    ) as server:
        server.watch()
        yield server


@pytest.fixture(scope="class")
def server(request):
    with serving(getattr(request, "param", "auto")) as server:
        yield server


class TestByDefault:
    @pytest.mark.parametrize("name", ORDINARY)
    def test_an_ordinary_one_serves(self, server, name):
        reply = beside_a_neighbour(server, ORDINARY[name] | {"max_tokens": 20})
        assert reply.ok, reply.text

    @pytest.mark.parametrize("name", EITHER_WAY)
    def test_an_odd_one_serves_or_gets_a_400(self, server, name):
        assert beside_a_neighbour(server, EITHER_WAY[name]).status_code in (200, 400)

    @pytest.mark.parametrize("name", COSTLY)
    def test_a_costly_one_gets_a_400(self, server, name):
        reply = beside_a_neighbour(server, COSTLY[name])
        assert (reply.status_code, "grammar" in reply.text) == (400, True), reply.text

    def test_a_passing_error_of_the_system_is_no_verdict(self, server):
        api, session = psutil.Process(server.process.pid), requests.Session()
        body = {"prompt": "Go.", "max_tokens": 2}

        def complete(schema):  # on a connection that is open already
            url = f"{server.url}/v1/completions"
            return session.post(url, json=body | constraint(json=schema), timeout=60)

        assert complete({"type": "null"}).ok
        limits = api.rlimit(psutil.RLIMIT_NOFILE)
        # The standard streams have these three. With none, ZeroMQ could not even poll.
        api.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
        try:
            replies = [complete({"enum": ["once"]})]
        finally:
            api.rlimit(psutil.RLIMIT_NOFILE, limits)
        warnings = server.log.count("serves a grammar untried")
        replies.append(complete({"enum": ["once"]}))
        assert [reply.status_code for reply in replies] == [200, 200]
        assert server.log.count("serves a grammar untried") == warnings > 0


def test_behind_the_rust_front_end():
    with serving("xgrammar", VLLM_USE_RUST_FRONTEND="1") as server:
        for name in ("choices", "wide"):
            reply = beside_a_neighbour(server, ORDINARY[name] | {"max_tokens": 20})
            assert reply.ok, reply.text
        for name in ("a billion items", "pattern", "regex", "hidden"):
            reply = beside_a_neighbour(server, COSTLY[name])
            assert reply.status_code == 400, reply.text
            assert "The grammar of this request" in reply.text
        assert "untried" not in server.log
        helpers = psutil.Process(server.process.pid).children(recursive=True)
        psutil.Process(server.process.pid).terminate()
        _, alive = psutil.wait_procs(helpers, timeout=30)
        assert all(p.status() == psutil.STATUS_ZOMBIE for p in alive)


@pytest.mark.parametrize("server", ["guidance", "outlines"], indirect=True)
class TestOtherBackends:
    @pytest.mark.parametrize("name", ["a billion items", "multiples", "regex"])
    def test_they_are_bounded_too(self, server, name):
        assert beside_a_neighbour(server, COSTLY[name]).status_code in (200, 400)
