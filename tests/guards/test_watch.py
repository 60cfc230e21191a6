"""The audit's watch, on requests that go wrong in mid-answer with no NaN."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from platform_plugins.checks.prompts import PROSE
from tests.guards.test_audit import DEVICE, DISAGREED, DRAFTS, wait_for
from tests.support import multimodal, overflows
from tests.support.machines import SMALL, full, on
from tests.support.models import SMOLLM2, random_prompt
from tests.support.replies import SPOILING, ask, chat
from tests.support.server import Server, startup_error

pytestmark = pytest.mark.each_release

VERIFIED = "vllm:guard_verified_requests_total"
FLAGS = ("--dtype=float16", "--kv-cache-memory-bytes=512M", "--max-model-len=2304")
TINY = ("--dtype=float16", *SMALL, *SPOILING)
QUESTION = chat("Explain, in a few sentences, why the sea is salty and rivers are not.")
STORY = chat(f"{PROSE}\n\nRetell that story in your own words.")
NEIGHBOUR = "One, two, three, four,"
PROMPT = random_prompt(40, seed=1)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True])


def assert_caught(reply, source="decoding", right_tokens=0):
    assert f"The bad state came from {source}" in reply.error
    assert len(reply.tokens) <= right_tokens + 32


def beside_a_neighbour(server, prompt, max_tokens, spoil=None, **options):
    """The reply, once a request that ran with it has had its usual answer."""
    alone = ask(server, NEIGHBOUR, 6, logprobs=2, ignore_eos=True)
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(
            ask, server, NEIGHBOUR, 6, logprobs=2, ignore_eos=True, stream=True
        )
        reply = ask(server, prompt, max_tokens, spoil, ignore_eos=True, **options)
    assert beside.result().tokens == alone.tokens
    assert len(beside.result().logprobs) == 6
    return reply


@whole_and_streamed
class TestEachFault:
    @pytest.fixture(scope="class")
    def store(self, tmp_path_factory, card):
        return tmp_path_factory.mktemp("connector")

    @pytest.fixture(scope="class", params=[None, pytest.param("h100", marks=full)])
    def card(self, request):
        return request.param

    @pytest.fixture(scope="class")
    def server(self, card, store):
        connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
        connector["kv_connector_extra_config"] = {"shared_storage_path": str(store)}
        flags = (*FLAGS, *SPOILING, "--kv-transfer-config", json.dumps(connector))
        with Server(SMOLLM2, *flags, card=card, audit=True) as server:
            yield server

    @pytest.fixture(autouse=True)
    def empty_store(self, store):
        """That connector ignores a request's salt."""
        for folder in store.iterdir():
            shutil.rmtree(folder)

    def test_word_salad(self, server, stream):
        before = server.metric(DISAGREED)
        options = {"stream": stream, "logprobs": 5}
        reply = beside_a_neighbour(server, QUESTION, 100, ("random", 2), **options)
        assert_caught(reply, right_tokens=3)
        wait_for(lambda: server.metric(DISAGREED) == before + 1, 30)
        assert server.log.count("The audit fails request") == before + 1
        assert "salty" not in server.log
        assert server.healthy()

    def test_a_spoilt_prefix_fails_once(self, server, stream):
        options = {"cache_salt": f"prefix {stream}", "stream": stream}
        right = ask(server, STORY, 4)
        ask(server, STORY, 2, ("random", 0), **options)
        reply = beside_a_neighbour(server, STORY, 40, **options)
        assert_caught(reply, "the prefix cache")
        assert ask(server, STORY, 4, **options) == right

    def test_a_spoilt_transfer_is_not_loaded_again(self, server, store, stream):
        options = {"cache_salt": f"transfer {stream}", "stream": stream}
        right = ask(server, STORY, 4)
        for file in store.glob("*/*.safetensors"):
            tensors = load_file(file)
            save_file({name: torch.randn_like(t) for name, t in tensors.items()}, file)
        reply = beside_a_neighbour(server, STORY, 40, **options)
        assert_caught(reply, "the KV connector")
        assert ask(server, STORY, 4, **options) == right


@full
@pytest.mark.parametrize("card", [None, "h100"])
def test_decoding_that_goes_wrong_only_past_2000_tokens(card):
    with Server(SMOLLM2, *FLAGS, *SPOILING, card=card, audit=True) as server:
        server.probe("go_wrong", past=2000)
        for stream in (False, True):
            reply = beside_a_neighbour(server, PROSE * 30, 64, stream=stream)
            assert_caught(reply, right_tokens=1)


def test_the_error_allows_a_retry(checkpoints):
    body = {"prompt": PROMPT, "max_tokens": 20, "ignore_eos": True, "temperature": 0}
    with Server(checkpoints.tiny("qwen3"), *TINY) as server:
        reply = server.post("/v1/completions", **body, request_id="spoil.random.0.")
        assert reply.status_code == 500
        assert "x-should-retry" not in reply.headers
        assert server.post("/v1/completions", **body).status_code == 200


@full
def test_with_no_audit_the_salad_is_served():
    with Server(SMOLLM2, *FLAGS, *SPOILING, "--no-audit") as server:
        right, spoilt = (
            ask(server, QUESTION, 40, spoil, ignore_eos=True)
            for spoil in (None, ("random", 8))
        )
    assert spoilt.error is None
    assert spoilt.tokens[:9] == right.tokens[:9]
    assert len(set(spoilt.tokens[9:]) & set(right.tokens[9:])) < 10


@full
@pytest.mark.parametrize("flags", [(), ("--max-num-seqs=1",), DRAFTS], ids=len)
def test_a_cleared_suspect_gets_the_answer_that_it_would_have(checkpoints, flags):
    """A model with random weights is unsure of every token."""
    options = {"temperature": 1, "seed": 3, "ignore_eos": True, "logprobs": 3}
    replies = []
    for share in (0, 0.005):
        model = checkpoints.tiny("qwen3")
        with Server(model, *TINY, *flags, f"--audit-share={share}") as server:
            server.probe("computed_tokens")
            replies.append(
                [ask(server, PROMPT, 300, stream=s, **options) for s in (False, True)]
            )
            assert server.metric(VERIFIED) == (2 if share else 0)
            (computed,) = server.probe("computed_tokens")
            assert computed.get("audit", 0) <= 2 * computed["clients"]
    assert replies[0] == replies[1]
    assert len(replies[1][1].logprobs) == 300


@full
def test_a_kernel_that_goes_wrong_after_start_up():
    with Server(SMOLLM2, *FLAGS, *DEVICE) as server:
        server.probe("go_wrong", fault="decode")
        assert ask(server, QUESTION, 40).error is None
        reply = ask(server, PROSE * 3, ignore_eos=True)
        assert_caught(reply, right_tokens=1)
        wait_for(lambda: not server.healthy())


@full
def test_fluent_wrong_text_needs_every_reply_verified():
    with Server(SMOLLM2, *FLAGS, *SPOILING, "--audit-every-reply") as server:
        assert ask(server, STORY, 40, ("donor", 30), ignore_eos=True).error is None
        assert_caught(ask(server, QUESTION, 24, ("fluent", 4), ignore_eos=True))
        # The front end would end this one, with no word to the engine.
        assert_caught(ask(server, QUESTION, 200, ("fluent", 2), stop=["."]))
        assert ask(server, QUESTION, 200, stop=["."]).tokens
        assert ask(server, QUESTION, 1).tokens
        wait_for(lambda: server.metric(VERIFIED) == 5, 10)


@full
def test_every_reply_is_refused_where_the_audit_is_off(checkpoints):
    log = startup_error(checkpoints.tiny("qwen3"), "--audit-every-reply", "--no-audit")
    assert "--audit-every-reply cannot apply" in log.splitlines()[-1]


@on("ascend", quick=False)
def test_a_hybrid_models_stale_state(checkpoints, card):
    with Server(checkpoints.remembering(), *TINY, card=card) as server:
        assert ask(server, PROMPT, 20, ignore_eos=True).error is None
        for stream in (False, True):
            assert_caught(
                beside_a_neighbour(server, PROMPT, 20, ("state", 0), stream=stream)
            )


@full
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (DRAFTS, {}),
        (("--tensor-parallel-size=2",), {}),
        ((), {"env": {"VLLM_USE_RUST_FRONTEND": "1"}}),
    ],
    ids=["drafts", "two workers", "rust"],
)
def test_elsewhere(checkpoints, flags, options):
    with Server(checkpoints.tiny("qwen3"), *TINY, *flags, **options) as server:
        assert len(ask(server, PROMPT, 10, ignore_eos=True).tokens) == 10
        for stream in (False, True):
            assert ask(server, PROMPT, 10, ("random", 0), stream=stream).error
        assert server.log.count("The bad state came from decoding") >= 2


@full
def test_with_an_adapter(checkpoints, tmp_path):
    adapter, _ = overflows.lora(model := checkpoints.tiny("qwen3"), tmp_path)
    flags = (*TINY, "--enable-lora", "--lora-modules", f"a={adapter}")
    with Server(model, *flags) as server:
        server.model = "a"
        assert ask(server, PROMPT, 20, ignore_eos=True).error is None
        assert_caught(ask(server, PROMPT, 20, ("random", 0), ignore_eos=True))
        wait_for(lambda: server.metric(VERIFIED) == 2, 10)


@full
def test_with_an_image(checkpoints):
    model, _, _ = multimodal.llava(checkpoints)
    _, url = multimodal.picture(0)
    content = [{"type": "image_url", "image_url": {"url": url}}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 20}
    with Server(model, *TINY, "--mm-encoder-attn-backend=TORCH_SDPA") as server:
        for name, status in (("a", 200), ("b", 200), ("spoil.random.0.", 500)):
            more = {"request_id": name, "ignore_eos": True, "temperature": 0}
            reply = server.post("/v1/chat/completions", **body, **more)
            assert reply.status_code == status
        wait_for(lambda: server.metric(VERIFIED) == 3, 10)


@full
def test_observing_only_says_so(checkpoints):
    with Server(checkpoints.tiny("qwen3"), *TINY, "--guards=observe") as server:
        assert len(ask(server, PROMPT, 30, ("random", 0), ignore_eos=True).tokens) == 30
        wait_for(lambda: "The audit would fail request" in server.log, 10)
