"""`vllm-platform doctor URL`, on servers that have no guards."""

import json
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
from safetensors.torch import load_file, save_file

from tests.guards.test_audit import DEVICE, DRAFTS
from tests.support import overflows
from tests.support.machines import full
from tests.support.models import SMOLLM2
from tests.support.quantize import Scheme, plain_smollm2, write_quantized
from tests.support.server import Server

UNGUARDED = ("--guards=off", "--dtype=float16", "--kv-cache-memory-bytes=256M")
WITHOUT_TORCH = (
    "import sys; sys.modules.update(torch=None, vllm=None);"
    "from platform_plugins.cli.main import main; sys.exit(main())"
)


def doctor(url, *arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH, "doctor", url, "--json"]
    command += ["--max-length=400", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout, result.stderr
    print(result.stdout)
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    return result.returncode, report


@contextmanager
def listening(answer):
    """`answer(method, path, body)` gives the status and the bytes."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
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
            headers = {"Authorization": "Bearer secret"}
            reply = requests.request(
                method, server.url + path, json=body, headers=headers
            )
            return reply.status_code, reply.content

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
