"""However weights are replaced, each of headroom's factors applies exactly once."""

import pytest
import requests

from tests.support import overflows
from tests.support.models import random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import PROBE, Server

pytestmark = [pytest.mark.full, pytest.mark.each_release]
FLAGS = (
    "--dtype=float16",
    "--enable-sleep-mode",
    "--weight-transfer-config.backend=ipc",
)
EDITS = (overflows.stream, overflows.gated_product)
CHANGED = "layers.1.mlp.down_proj"


def trained(model):
    overflows.scale(model, CHANGED, -1)


@pytest.fixture(scope="module")
def models(checkpoints):
    return [
        overflows.overflowing(checkpoints, "qwen3", *EDITS, *more)
        for more in ([], [trained])
    ]


@pytest.fixture(scope="module", params=["auto", "layerwise"])
def server(models, request):
    env = {"VLLM_RELOAD_MODE": request.param}
    with Server(models[0], *FLAGS, *PROBE, env=env, card="h100") as server:
        server.reloads = request.param
        assert '"stream": ' in server.log
        yield server


def load(server, model, how, only=""):
    server.probe("load_weights", path=f"{model}/model.safetensors", how=how, only=only)
    server.reset_prefix_cache()


def check(server, model):
    (before,) = server.probe("count_graphs")
    choice = server.complete(random_prompt(20, seed=0), 4, logprobs=0)
    assert_greedy(model, choice, "float16")
    assert server.probe("count_graphs")[0]["replays"] > before["replays"]


@pytest.mark.parametrize("only", ["", CHANGED], ids=["whole", "partial"])
@pytest.mark.parametrize("how", ["reload", "update", "directly"])
def test_new_weights(server, models, how, only):
    if only and how != "directly" and server.reloads == "auto":
        pytest.skip("vLLM takes a partial update only layer by layer")
    for model in reversed(models):
        load(server, model, how, only)
        check(server, model)


@pytest.mark.parametrize("level", [1, 2])
def test_a_wake(server, models, level):
    requests.post(f"{server.url}/sleep?level={level}").raise_for_status()
    requests.post(f"{server.url}/wake_up").raise_for_status()
    if level == 2:
        load(server, models[0], "reload")
    check(server, models[0])
