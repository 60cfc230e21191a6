"""Logits that are all equal give token 0 too, though every one is finite."""

import shutil
import time
from pathlib import Path

import openai
import pytest
import requests
from huggingface_hub import snapshot_download

from tests.support.machines import SMALL, full
from tests.support.models import SMOLLM2, VOCAB_SIZE, damaged, random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import PROBE, Server, startup_error

PROMPT = random_prompt(9, seed=0)
O_PROJ = "model.layers.1.self_attn.o_proj"


@full
@pytest.mark.parametrize(
    ("name", "value", "where"),
    [
        ("model.norm.weight", 0, "a collapse to zero in the output of model.norm"),
        (f"{O_PROJ}.weight", 2.5e37, rf"e\+3\d in the output of {O_PROJ}"),
    ],
)
def test_damaged_weights_that_preflight_was_not_asked_about(
    checkpoints, tmp_path, name, value, where
):
    model = damaged(checkpoints.tiny("llama"), tmp_path, name, value)
    with Server(model, "--dtype=bfloat16", "--guards=off") as server:
        assert server.complete(PROMPT).text == "!" * 8
        assert server.metric("vllm:guard_enabled", mode="off") == 0
    with Server(model, "--dtype=bfloat16", "--no-preflight") as server:
        with pytest.raises(openai.InternalServerError, match=f"flat.*{where}.*damaged"):
            server.complete(PROMPT)
        assert "preflight off (the options ask so), headroom on" in server.log
        assert server.metric("vllm:guard_enabled", guard="preflight") == 0
        assert server.metric("vllm:guard_enabled", mode="on") == 5


@full
def test_the_end_of_an_unfinished_download(tmp_path):
    source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    model = Path(shutil.copytree(source, tmp_path / "model"))
    with open(model / "model.safetensors", "r+b") as file:
        file.seek(-4096, 2)
        file.write(bytes(4096))
    # The file ends with this matrix, and then the final norm's 576 values of two bytes.
    hole = f"{4096 - 576 * 2} bytes of model.layers.9.self_attn.v_proj.weight are zero"
    assert hole in startup_error(model).splitlines()[-1]


@pytest.mark.parametrize("card", [None, pytest.param("h100", marks=full)])
class TestWhileServing:
    @pytest.fixture
    def server(self, checkpoints, card):
        flags = ("--dtype=float16", *PROBE, *(() if card else SMALL))
        flags += (f"--max-model-len={2 * VOCAB_SIZE}",)  # one prompt has every token
        with Server(checkpoints.tiny("qwen3"), *flags, card=card) as server:
            yield server

    def test_lost_weights_are_an_error_and_a_levelled_row_is_not(self, server, card):
        assert server.metric("vllm:request_success_total") == 0
        assert server.metric("vllm:guard_enabled") == (5 if card else 6)  # the audit
        # In float32, this swamps every logit.
        level = {"logit_bias": dict.fromkeys(range(VOCAB_SIZE), 0), "temperature": 2}
        assert server.complete(PROMPT, 2, repetition_penalty=1e30, **level).token_ids
        every = {"prompt": list(range(VOCAB_SIZE)), "max_tokens": 1}
        assert server.complete(**every, structured_outputs={"regex": "a|b"}).token_ids

        for only, where in (("", "input of model.layers.0"), ("model.norm", "output")):
            server.probe("lose_weights", only=only)
            for options in ({}, {"structured_outputs": {"regex": "[ab]+"}}):
                with pytest.raises(openai.InternalServerError, match=f"flat.*{where}"):
                    server.complete([*PROMPT, len(only)], **options)
            if only:
                while server.healthy():
                    time.sleep(0.1)
                assert "model.norm" in requests.get(f"{server.url}/health").text
            server.probe("repair")
        assert_greedy(server.model, server.complete(PROMPT, logprobs=0), "float16")
