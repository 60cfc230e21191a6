"""One request never harms another: not by a widening, an adapter or its embeddings."""

import base64
import io
import json
import time

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import overflows
from tests.support.machines import full
from tests.support.models import TRAP_TOKEN, random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import PROBE, Server, startup_error

FLAGS = ("--dtype=float16", "--block-size=16", *PROBE)
BYSTANDERS = [random_prompt(length, seed=length) for length in (5, 40, 90)]


def bits(server):
    choices = (server.complete(p, 6, logprobs=5, ignore_eos=True) for p in BYSTANDERS)
    return [choice.logprobs.top_logprobs for choice in choices]


def embedded(server, vectors, **options):
    torch.save(vectors, saved := io.BytesIO())
    embeds = base64.b64encode(saved.getvalue()).decode()
    return server.complete(None, 2, prompt_embeds=embeds, **options)


def edited_adapter(model, folder, edit):
    adapter, _ = overflows.lora(model, folder)
    path = adapter / "adapter_model.safetensors"
    save_file({**edit({n: t.clone() for n, t in load_file(path).items()})}, path)
    return adapter


def with_nan(tensors):
    next(iter(tensors.values()))[0, 0] = torch.nan
    return tensors


def past_float16(tensors):
    return {name: tensor.float() * 1e6 for name, tensor in tensors.items()}


def for_another_model(tensors):
    return {name.replace(".layers.", ".blocks."): t for name, t in tensors.items()}


def huge(tensors):
    return {name: tensor.sign() * 60_000 for name, tensor in tensors.items()}


class TestFailedRequests:
    @pytest.fixture(scope="class")
    def server(self, checkpoints):
        flags = (*FLAGS, "--enable-prompt-embeds", "--enable-lora")
        env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        with Server(checkpoints.tiny("llama"), *flags, env=env) as server:
            bits(server)  # from now on, from the prefix cache
            yield server

    @pytest.fixture(autouse=True)
    def bystanders_keep_their_bits(self, server):
        before = bits(server)
        yield
        assert bits(server) == before

    def load(self, server, folder, edit):
        path = str(edited_adapter(server.model, folder, edit))
        return server.post(
            "/v1/load_lora_adapter", lora_name=edit.__name__, lora_path=path
        )

    @pytest.mark.parametrize("value", [torch.inf, torch.nan, 1e6])
    def test_embeddings_that_are_not_finite(self, server, value):
        vectors = torch.randn(4, 64)
        vectors[2, 5] = value
        with pytest.raises(openai.BadRequestError, match=r"prompt_embeds.*not finite"):
            embedded(server, vectors)

    def test_embeddings_of_one_length_do_not_share_a_failure(self, server):
        for layer in (0, 1):
            name = f"model.layers.{layer}.mlp.down_proj"
            server.probe("corrupt_layer", name=name, times=99)
            with pytest.raises(openai.InternalServerError, match=name) as error:
                embedded(server, torch.randn(4, 64))
            server.probe("repair")
            assert "kernel" not in str(error.value)

    @pytest.mark.parametrize(
        ("edit", "why"),
        [
            (with_nan, "not finite"),
            (past_float16, "not finite in float16"),
            (for_another_model, "none of its tensors matches"),
        ],
    )
    def test_a_broken_adapter_is_refused_by_name(self, server, tmp_path, edit, why):
        reply = self.load(server, tmp_path, edit)
        assert not reply.ok
        assert f"adapter '{edit.__name__}'" in reply.text
        assert why in reply.text

    def test_a_widening_that_cures_nothing_is_undone(self, server, tmp_path):
        assert self.load(server, tmp_path, huge).ok
        reply = server.post("/v1/completions", model="huge", prompt=[1, 2, 3])
        assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
        assert "adapter 'huge'" in reply.text
        assert "kernel" not in reply.text
        assert "Headroom is widened" in server.log

    def test_so_is_one_of_the_stream_and_the_cache_is_kept(self, server):
        name = "model.layers.1.mlp.down_proj"
        server.probe("corrupt_layer", name=name, times=99, value="inf")
        with pytest.raises(openai.InternalServerError, match="Headroom cannot help"):
            server.complete([7, 8, 9])
        server.probe("repair")
        assert '{"stream": ' in server.log
        hits = server.metric("vllm:prefix_cache_hits_total")
        server.complete(BYSTANDERS[2])
        assert server.metric("vllm:prefix_cache_hits_total") == hits + 80
        assert server.log.rpartition("--headroom-factors ")[2].startswith("'{}'")


@full
@pytest.mark.parametrize("flags", [(), ("-pp", 2)])
def test_a_broken_adapter_stops_start_up(checkpoints, tmp_path, flags):
    model = checkpoints.tiny("llama")
    adapter = edited_adapter(model, tmp_path, for_another_model)
    log = startup_error(model, "--enable-lora", f"--lora-modules=sql={adapter}", *flags)
    assert "refuses the adapter 'sql'" in log.splitlines()[-1]


def in_every_layer(model):
    embedding = model.model.embed_tokens.weight.data
    embedding[:, 0], embedding[TRAP_TOKEN, 0] = 0, 200
    model.lm_head.weight.data[TRAP_TOKEN] = 0
    for block in model.model.layers:
        mlp = block.mlp
        block.self_attn.o_proj.weight.data[0] = mlp.down_proj.weight.data[0] = 0
        mlp.gate_proj.weight.data[3] = mlp.up_proj.weight.data[3] = 0
        mlp.gate_proj.weight.data[3, 0] = mlp.up_proj.weight.data[3, 0] = 60
        mlp.down_proj.weight.data[:, 3] *= 2**-14


@pytest.mark.parametrize("floor", [{}, pytest.param({"stream": 4}, marks=full)])
def test_a_cure_goes_on_for_as_many_layers_as_it_takes(checkpoints, floor):
    model = overflows.overflowing(
        checkpoints, "llama", in_every_layer, num_hidden_layers=12
    )
    with Server(model, *FLAGS, "--headroom-factors", json.dumps(floor)) as server:
        # However many hopeless requests came first.
        server.probe("corrupt_layer", name="model.layers.0.mlp.down_proj", times=10**6)
        for token in range(25):
            with pytest.raises(openai.InternalServerError):
                server.complete([token])
        server.probe("repair")
        for choice in server.complete_together(
            [[5, TRAP_TOKEN], [TRAP_TOKEN]], logprobs=0
        ):
            assert_greedy(model, choice, "float16")
        time.sleep(0.5)
        factors = json.loads(
            server.log.rpartition("--headroom-factors ")[2].split("'")[1]
        )
        assert len(factors) == 12 + len(floor)
        assert factors.items() >= floor.items()
