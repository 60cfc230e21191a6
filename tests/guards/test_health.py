"""/health follows the device, and not what one client sends."""

import subprocess
import sys
import time

import openai
import pytest
import requests

from tests.support.commands import run
from tests.support.models import TRAP_TOKEN, random_prompt
from tests.support.server import PROBE, REPOSITORY, Server

FLAGS = ("--dtype", "float16", "--no-headroom", "--disable-log-stats", *PROBE)


@pytest.fixture(
    scope="module",
    params=[(), pytest.param(("--skip-tokenizer-init",), marks=pytest.mark.full)],
)
def server(request, checkpoints):
    with Server(checkpoints.trapped(), *FLAGS, *request.param) as server:
        yield server


def fail(server, prompt):
    with pytest.raises(openai.InternalServerError):
        server.complete(prompt)


def becomes(server, healthy):
    deadline = time.monotonic() + 60
    while server.healthy() != healthy and time.monotonic() < deadline:
        time.sleep(0.1)
    return server.healthy() == healthy


def health_check(server):
    """The images' own, given a process that has the server's flags."""
    flags = ("--host", "127.0.0.1", f"--port={server.url.rpartition(':')[2]}")
    idle = [sys.executable, "-c", "input()", *flags]
    with subprocess.Popen(idle, stdin=subprocess.PIPE) as process:
        result = run("python", REPOSITORY / "docker/health-check", process.pid)
        process.kill()
    return result


def test_poisonous_prompts_never_make_it_unhealthy(server):
    for seed in range(30):
        fail(server, [*random_prompt(10, seed), TRAP_TOKEN])
        assert server.healthy()
    time.sleep(1)
    assert server.healthy()
    assert "self-check" not in server.log


def test_nor_does_a_pause_after_them(server):
    for seed in range(3):
        fail(server, [*random_prompt(5, seed), TRAP_TOKEN])
    requests.post(f"{server.url}/pause", timeout=30).raise_for_status()
    try:
        for _ in range(10):
            assert server.healthy()
            time.sleep(0.1)
    finally:
        requests.post(f"{server.url}/resume", timeout=30).raise_for_status()


def test_a_device_that_keeps_failing_is_unhealthy_until_it_answers(server):
    server.probe("corrupt_layer", name="model.layers.0.mlp.down_proj", times=10**9)
    for seed in range(6):
        fail(server, random_prompt(10, seed))
    assert becomes(server, healthy=False)
    assert health_check(server).stderr == "/health answered 503\n"
    assert "/health is now 503" in server.log
    server.probe("repair")
    assert becomes(server, healthy=True)
    assert health_check(server).returncode == 0
    assert server.complete(random_prompt(10, seed=99)).token_ids
