"""New weights reach our kernels in place, and preflight looks at them again."""

import pytest
import requests
import torch

from tests.guards.test_audit import wait_for
from tests.support import overflows
from tests.support.machines import SMALL, full, on
from tests.support.models import damaged, random_prompt
from tests.support.oracle import assert_greedy
from tests.support.quantize import Scheme, write_quantized
from tests.support.server import PROBE, Server
from tests.support.versions import IS_VLLM_0_35

pytestmark = pytest.mark.each_release

PROMPT = random_prompt(20, seed=0)


def load(server, model, how="reload", only=""):
    server.probe("load_weights", path=f"{model}/model.safetensors", how=how, only=only)
    server.reset_prefix_cache()


def check(server, reference):
    assert_greedy(reference, server.complete(PROMPT, 3, logprobs=0), "float16")


def trained(model):
    overflows.scale(model, "_proj|experts|lm_head", -1)


@on("nvidia", "ascend")
def test_packed_layers_take_new_weights(checkpoints, tmp_path, card):
    # Zero points keep a GPU's layers on our kernels.
    (old, old_twin), (new, new_twin) = (
        write_quantized(
            overflows.overflowing(checkpoints, "qwen3_moe", *edits),
            tmp_path / str(len(edits)),
            Scheme("gptq"),
            lm_head=True,
        )
        for edits in ([], [trained])
    )
    with Server(old, *SMALL, *PROBE, card=card) as server:
        check(server, old_twin)
        load(server, new)
        check(server, new_twin)
        load(server, old, "directly", only="proj")
        load(server, old, "directly", only="lm_head")
        check(server, old_twin)
        with pytest.raises(requests.HTTPError):
            load(server, new, only="k_proj")
        # From 0.36 a card reloads by vLLM's direct path, which is the first to refuse.
        if card and not IS_VLLM_0_35:
            assert "start a new full update" in server.log
        else:
            assert "qkv_proj got new values for only" in server.log


class TestPreflightAgain:
    @pytest.fixture(scope="class")
    def server(self, checkpoints):
        with Server(
            checkpoints.tiny("qwen3"), "--dtype=float16", *SMALL, *PROBE
        ) as server:
            yield server

    @pytest.mark.parametrize(
        ("name", "value", "fault"),
        [
            (
                "model.layers.1.mlp.down_proj.weight",
                torch.nan,
                "layers.1.mlp.down_proj",
            ),
            ("model.norm.weight", 0, "model.norm.weight, is all zero"),
        ],
    )
    def test_a_bad_reload_fails_by_name(self, server, tmp_path, name, value, fault):
        with pytest.raises(requests.HTTPError):
            load(server, damaged(server.model, tmp_path, name, value))
        assert (
            fault in server.log.rpartition("refuses the new weights")[2].splitlines()[0]
        )
        load(server, server.model)
        check(server, server.model)

    def test_a_lost_rotary_table_is_restored(self, server):
        server.probe("lose_buffers")
        with pytest.raises(AssertionError):  # fluent, and wrong
            check(server, server.model)
        load(server, server.model)
        assert "Preflight restores model.layers.0.self_attn.rotary_emb" in server.log
        check(server, server.model)
        wait_for(lambda: server.metric("vllm:guard_preflight_findings_total"), 10)


@full
def test_a_wake_that_leaves_a_table_empty(checkpoints):
    flags = ("--dtype=float16", "--enable-sleep-mode", *PROBE)
    with Server(checkpoints.tiny("qwen3"), *flags, card="h100") as server:
        requests.post(f"{server.url}/sleep?level=1").raise_for_status()
        requests.post(f"{server.url}/wake_up").raise_for_status()
        server.probe("lose_buffers")
        check(server, server.model)
        assert "Preflight restores" in server.log


@full
def test_a_wake_without_weights_is_a_503_until_they_are_reloaded(checkpoints):
    flags = ("--dtype=float16", "--enable-sleep-mode", *PROBE)
    with Server(checkpoints.tiny("qwen3"), *flags, card="h100") as server:
        requests.post(f"{server.url}/sleep?level=2").raise_for_status()
        requests.post(f"{server.url}/wake_up").raise_for_status()
        wait_for(lambda: not server.healthy(), 5)
        for stream in (False, True):
            reply = server.post("/v1/completions", prompt=PROMPT, stream=stream)
            assert reply.status_code == 503
            assert "woke without its weights" in reply.text
        load(server, server.model)
        check(server, server.model)
        assert server.healthy()
