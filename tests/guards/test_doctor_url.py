"""`vllm-platform doctor URL`, on servers that have no guards."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers import llama_server
from tests.guards.test_audit import DEVICE, DRAFTS
from tests.support import overflows
from tests.support.gguf_models import LLAMA_CPP, GgufFiles
from tests.support.machines import full
from tests.support.models import PYTHIA, RERANKER, SMOLLM2
from tests.support.quantize import Scheme, plain_smollm2, write_quantized
from tests.support.server import Server

UNGUARDED = ("--guards=off", "--dtype=float16", "--kv-cache-memory-bytes=256M")
WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, vllm=None);"
    "from platform_plugins.cli.main import main; sys.exit(main())"
)


def doctor(url, *arguments, **env):
    command = [sys.executable, "-c", WITHOUT_TORCH, "doctor", url, "--json"]
    command += ["--max-length=400", *map(str, arguments)]
    env = os.environ | env
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.stdout, result.stderr
    print(result.stdout)
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    return result.returncode, report


@contextmanager
def listening(answer, keys=None):
    """`answer(method, path, body)` gives the status and the bytes. `keys` gets each
    request's credentials."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if keys is not None:
                keys.append(self.headers.get("Authorization"))
            status, content = answer(self.command, self.path, json.loads(body or "{}"))
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = reply

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:  # or its thread would spin for the rest of the run
            server.shutdown()


def forwarding(server, method, path, body):
    headers = {"Authorization": "Bearer secret"}
    reply = requests.request(method, server.url + path, json=body, headers=headers)
    return reply.status_code, reply.content


@full
def test_a_server_that_is_healthy_and_then_goes_wrong(tmp_path):
    key, picture = "--api-key=secret", tmp_path / "checks.svg"
    with Server(SMOLLM2, *UNGUARDED, *DEVICE, key) as server:
        status, report = doctor(server.url)
        assert status == 2
        assert "--api-key" in report["verdict"]

        status, report = doctor(f"{server.url}/v1", key, "--plot", picture)
        assert status == 0
        assert [check["result"] for check in report["checks"]] == ["right"] * 7
        assert picture.stat().st_size

        def as_an_old_release(method, path, body):
            body.pop("return_tokens_as_token_ids", None)
            return forwarding(server, method, path, body)

        with listening(as_an_old_release) as old:
            assert doctor(old)[0] == 0
            server.probe("go_wrong", fault="decode")
            assert doctor(old)[0] == 1

        for fault, words in {
            "decode": "356 tokens, decoding differs",
            "nan": "356 tokens, the model fails",
            "hit": "--no-enable-prefix-caching",
            "batch": "only in a batch",
        }.items():
            server.probe("go_wrong", fault=fault)
            status, report = doctor(server.url, key)
            assert status == 1
            assert words in report["verdict"], fault
        server.probe("go_wrong", fault=None)
        server.probe("lose_weights", only="model.norm")
        assert "logits are all equal" in doctor(server.url, key)[1]["verdict"]


@full
class TestOneServerSeenInManyWays:
    @pytest.fixture(scope="class")
    def server(self):
        with Server(SMOLLM2, *UNGUARDED, *DEVICE, "--max-model-len=640") as server:
            yield server

    def test_deep(self, server):
        command = [sys.executable, "-c", WITHOUT_TORCH, "doctor", server.url, "--deep"]
        before = server.metric("vllm:request_success_total")
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
        for name in ("a hit at a block's edge", "cancelled", "identical requests"):
            assert re.search(f"right +{name}", result.stdout)
        announced = int(re.match(r"--deep sends about (\d+)", result.stderr)[1])
        sent = server.metric("vllm:request_success_total") - before
        assert announced / 1.5 < sent < 1.5 * announced

    def test_the_v0_engine_scores_nothing_that_it_has_cached(self, server):
        beginnings, scored_again = set(), []

        def as_v0(method, path, body):
            if path == "/version":
                return 200, b'{"version": "0.7.3"}'
            if body.get("echo") and str(body["prompt"])[:40] in beginnings:
                scored_again.append(body)
            beginnings.add(str(body.get("prompt"))[:40])
            return forwarding(server, method, path, body)

        with listening(as_v0) as url:
            assert [doctor(url)[0] for _ in range(2)] == [0, 0]
        assert not scored_again

    def test_a_busy_server_is_asked_again(self, server):
        numbers = itertools.count()

        def busy(*request):
            return (429, b"") if next(numbers) == 2 else forwarding(server, *request)

        with listening(busy) as url:
            assert doctor(url, "--max-length=128")[0] == 0

    def test_a_proxys_error_is_not_the_models(self, server):
        def failing(method, path, body):
            if method == "POST":
                return 500, b"upstream reset"
            return forwarding(server, method, path, body)

        with listening(failing) as url:
            assert doctor(url)[0] == 2


@full
def test_a_server_that_fails_only_on_the_users_prompt(checkpoints):
    def build():
        model = AutoModelForCausalLM.from_pretrained(SMOLLM2)
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
        (token,) = tokenizer.encode(" museum")
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model.config.tie_word_embeddings = False
        model.model.embed_tokens.weight.data[token, 0] = 1e5
        return model, tokenizer

    with Server(checkpoints.save("rare", build), *UNGUARDED) as server:
        status, report = doctor(server.url, "--max-length=128", "--prompt=A museum!")
    assert status == 1
    assert "your prompt" in report["verdict"]


@full
def test_rounding_is_not_blamed_on_a_kernel():
    with Server(PYTHIA, *UNGUARDED, "--dtype=bfloat16") as server:
        status, report = doctor(server.url)
    assert status == 2
    assert "too coarse" in report["verdict"]


@full
def test_a_reranker():
    with Server(RERANKER, "--guards=off") as server:
        status, report = doctor(server.url)
    assert status == 0
    assert [check["result"] for check in report["checks"]] == ["right"] * 3


@full
def test_llama_cpps_server(tmp_path):
    model = GgufFiles(tmp_path).quantized("smollm2", "Q8_0")
    with llama_server(LLAMA_CPP / "llama-server", model, clients=1) as url:
        status, report = doctor(url.removeprefix("http://"), "--prompt=Hello")
    assert status == 0
    right = {check["name"] for check in report["checks"] if check["result"] == "right"}
    assert right >= {"finite output", "your prompt", "copying"}


def test_the_variables_key_goes_only_to_this_machine():
    """The listener is the proxy for other hosts, so nothing leaves the machine."""
    keys = []
    with listening(lambda *_: (200, b"{}"), keys) as url:
        env = {"VLLM_API_KEY": "ours", "http_proxy": url, "no_proxy": ""}
        doctor(url, **env)
        doctor("http://elsewhere.invalid", **env)
        doctor("http://elsewhere.invalid", "--api-key=theirs", **env)
    assert keys == ["Bearer ours", None, "Bearer theirs"]


def _q_and_k_as_gguf_has_them(checkpoints, folder):
    model = shutil.copytree(plain_smollm2(folder), folder / "model")
    tensors = load_file(model / "model.safetensors")
    for name, rows in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensors[name] = rows.view(-1, 2, 32, 576).swapaxes(1, 2).reshape(rows.shape)
    save_file(tensors, model / "model.safetensors")
    return model


def _zero_points_off_by_one(checkpoints, folder):
    scheme = Scheme("gptq", group_size=64)
    model, _ = write_quantized(plain_smollm2(folder), folder, scheme)
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    (model / "config.json").write_text(json.dumps(config))
    return model


@full
@pytest.mark.parametrize("write", [_q_and_k_as_gguf_has_them, _zero_points_off_by_one])
def test_misread_weights(checkpoints, tmp_path, write):
    # In float16, such weights may overflow first.
    flags = ("--guards=off", "--dtype=float32", "--max-model-len=192")
    with Server(write(checkpoints, tmp_path), *flags) as server:
        status, report = doctor(server.url)
    assert status == 1
    assert "misread" in report["verdict"]
    assert "cannot copy" in report["checks"][-1]["detail"]


@full
def test_wrongly_accepted_drafts():
    flags = (*UNGUARDED, *DEVICE, *DRAFTS)
    with Server(SMOLLM2, *flags, env={"WRONG": "drafts"}) as server:
        status, report = doctor(server.url)
    assert status == 1
    assert "--speculative-config" in report["verdict"]


def test_an_overflow(checkpoints):
    model = overflows.overflowing(checkpoints, "llama", overflows.stream)
    with Server(model, *UNGUARDED) as server:
        status, report = doctor(server.url)
    assert status == 1
    assert "overflow of float16" in report["verdict"]


@pytest.mark.parametrize(
    ("status", "content"),
    [(200, b"[]"), (200, b"{}"), (200, b"<html>"), (404, b"\x1b[2J"), (503, b"")],
)
def test_what_is_no_model_server_cannot_be_judged(status, content):
    with listening(lambda *_: (status, content)) as url:
        code, report = doctor(url.replace("//", "//user:password@"))
    assert code == 2
    assert "could not tell" in report["verdict"]
    assert "password" not in json.dumps(report)
