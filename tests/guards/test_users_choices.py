"""No guard refuses a server, or a request, for what its user has chosen."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from tests.guards.test_audit import DEVICE, DISAGREED, wait_for
from tests.support import overflows
from tests.support.commands import fake_distribution
from tests.support.layers import blames_a_layer
from tests.support.machines import SMALL, full
from tests.support.models import VOCAB_SIZE, random_prompt
from tests.support.oracle import assert_greedy
from tests.support.ports import free_port
from tests.support.server import REPOSITORY, Server

FLAGS = (*SMALL, "--dtype=float16", "--audit-share=1")
PROCESSOR = f"{__name__}:BanOddTokens"


class BanOddTokens(LogitsProcessor):
    def apply(self, logits, ctx):
        logits[:, 1::2] = -torch.inf
        return logits


@pytest.fixture
def model(checkpoints):
    return checkpoints.tiny("llama")


def assert_stays_healthy(server, length=40):
    choices = [
        server.complete(random_prompt(length, seed), 20, ignore_eos=True)
        for seed in range(12)
    ]
    assert "engine again" not in server.log
    assert server.healthy()
    assert server.metric(DISAGREED) == 0
    return [token for choice in choices for token in choice.token_ids]


def test_a_logits_processor_from_an_entry_point(model, tmp_path):
    entry = f"[vllm.logits_processors]\nban = {PROCESSOR}\n"
    site = fake_distribution(tmp_path, "ban", "1.0", entry)
    with Server(model, *FLAGS, env={"PYTHONPATH": str(site)}) as server:
        assert "The audit passes" in server.log
        assert set(assert_stays_healthy(server)) <= set(range(0, VOCAB_SIZE, 2))


@full
@pytest.mark.parametrize("mode", ["processed_logprobs", "processed_logits"])
def test_a_logits_processor_with_processed_logprobs(model, mode):
    flags = ("--logits-processors", PROCESSOR, "--logprobs-mode", mode)
    with Server(model, *FLAGS, *flags) as server:
        assert "audit off (a logits processor" in server.log
        assert_stays_healthy(server)


@full
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic"},
        {"rope_type": "longrope", "original_max_position_embeddings": 128}
        | {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_that_transformers_chooses_for_each_step(checkpoints, rope):
    model = overflows.overflowing(
        checkpoints,
        "llama",
        max_position_embeddings=128 if rope["rope_type"] == "dynamic" else 512,
        rope_parameters=rope | {"factor": 4.0, "rope_theta": 100.0},
    )
    flags = ("--model-impl=transformers", "--max-model-len=512")
    env = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    with Server(model, *FLAGS, *flags, env=env) as server:
        assert "The audit passes" in server.log
        assert not blames_a_layer(server.log)
        assert_stays_healthy(server, length=115)
        assert_stays_healthy(server, length=300)


@full
def test_a_model_whose_prefix_hits_are_approximate_by_design(model):
    with Server(model, *FLAGS, *DEVICE, env={"WRONG": "bounded replay"}) as server:
        assert "audit off (--swa-bounded-replay" in server.log


@full
@pytest.mark.parametrize("mode", ["off", "observe"])
def test_guards_that_are_not_on_refuse_nothing(model, tmp_path, mode):
    shutil.copytree(model, model := tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.2,}')
    refused_when_on = [
        {"logit_bias": {"5": float("nan")}},
        {"min_tokens": 1, "stop_token_ids": list(range(120))},
        {"use_beam_search": True, "structured_outputs": {"regex": "a+"}},
    ]
    with Server(model, *FLAGS, "--guards", mode) as server:
        for options in refused_when_on:
            reply = server.post("/v1/completions", prompt="a", max_tokens=2, **options)
            assert reply.ok, reply.text
        for cause in ("not a valid JSON", "holds a NaN", "120 entries", "Beam search"):
            assert (cause in server.log) == (mode == "observe"), cause


@full
def test_a_new_server_takes_the_port_of_a_killed_one(model):
    with Server(model, *SMALL, fresh=True) as server:
        api = psutil.Process(server.process.pid)
        engines = api.children()
        api.send_signal(signal.SIGKILL)
        server.process.wait()
        assert any(engine.is_running() for engine in engines)
        with Server(model, *SMALL, port=server.port) as successor:
            assert_greedy(model, successor.complete([1, 2], logprobs=0), "bfloat16")


@full
def test_ranks_with_their_own_schedulers_and_clocks_agree(checkpoints, tmp_path):
    model = overflows.overflowing(checkpoints, "qwen3", overflows.rare_stream)
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env |= {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(REPOSITORY)}
    outputs = [tmp_path / f"{rank}.json" for rank in range(2)]
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.skewed_rank", model, output],
            env=env | dict.fromkeys(("RANK", "LOCAL_RANK"), output.stem),
        )
        for output in outputs
    ]
    try:
        wait_for(lambda: all(rank.poll() is not None for rank in ranks), seconds=150)
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads(output.read_text()) for output in outputs)
    assert first == second
    assert len(first["steps"]) > 300
