"""Class G: weights that could only give garbage stop start-up, by name."""

import numpy as np
import pytest
import torch
from gguf import GGUFReader

from tests.support.gguf_models import GgufFiles
from tests.support.models import damaged
from tests.support.quantize import Scheme, write_fp8, write_quantized
from tests.support.server import Server, startup_error

full = pytest.mark.full
HALF = ("--dtype", "float16")


def refusal(*arguments, **options):
    lines = startup_error(*arguments, **options).splitlines()
    assert "CheckpointError: " in lines[-1], "the refusal is the last thing in the log"
    return lines[-1]


@pytest.mark.parametrize(
    ("architecture", "name", "value", "message"),
    [
        ("qwen3", "lm_head.weight", None, "lacks {}"),
        ("llama", "model.layers.1.self_attn.k_proj.weight", None, "lacks {}"),
        ("llama", "model.norm.weight", 0, "{}, is all zero"),
        pytest.param(
            "gpt2", "transformer.ln_f.weight", 0, "{}, is all zero", marks=full
        ),
        pytest.param(
            "llama",
            "model.layers.1.self_attn.o_proj.weight",
            2.5e37,
            "{} holds 2.5e+37, which points to a damaged file",
            marks=full,
        ),
        (
            "gpt2",
            "transformer.h.1.mlp.c_fc.weight",
            1e5,
            "{} holds 100000, which float16",
        ),
        pytest.param(
            "qwen2", "model.embed_tokens.weight", None, "lacks {}", marks=full
        ),
        pytest.param(
            "qwen3", "model.layers.0.mlp.up_proj.weight", None, "lacks {}", marks=full
        ),
        pytest.param(
            "llama",
            "model.layers.0.mlp.up_proj.weight",
            torch.nan,
            "{} holds nan",
            marks=full,
        ),
        pytest.param(
            "mixtral",
            "model.layers.1.block_sparse_moe.experts.2.w2.weight",
            torch.inf,
            "{} holds inf",
            marks=full,
        ),
    ],
)
def test_a_bad_tensor_is_named(
    checkpoints, tmp_path, architecture, name, value, message
):
    model = damaged(checkpoints.tiny(architecture), tmp_path, name, value)
    assert message.format(name) in refusal(model, *HALF)


@full
def test_an_all_zero_head(checkpoints, tmp_path):
    model = damaged(checkpoints.tiny("qwen3"), tmp_path, "lm_head.weight", 0)
    with Server(model, "--guards", "observe") as server:
        assert server.complete("Hello").text == "!" * 8
        assert server.metric("vllm:guard_preflight_findings_total") == 1
    assert "lm_head.weight, is all zero" in refusal(model)


@pytest.mark.parametrize("card", [None, pytest.param("t4", marks=full)])
def test_nan_in_a_quantization_scale(checkpoints, tmp_path, card):
    source, _ = write_quantized(checkpoints.tiny("qwen3"), tmp_path, Scheme("awq"))
    name = "model.layers.1.self_attn.v_proj.scales"
    model = damaged(source, tmp_path, name, torch.nan)
    assert f"{name} holds nan" in refusal(model, card=card)


@full
def test_without_preflight_a_bad_scale_gives_garbage(checkpoints, tmp_path):
    source, _ = write_quantized(checkpoints.tiny("qwen3"), tmp_path, Scheme("awq"))
    model = damaged(source, tmp_path, "model.layers.0.mlp.down_proj.scales", torch.nan)
    with Server(model, "--guards", "off") as server:
        assert server.complete("Hello").text == "!" * 8


@full
def test_nan_in_a_gguf_block(tmp_path):
    path = GgufFiles(tmp_path).quantized("qwen3", "Q4_0")
    name = "blk.1.ffn_up.weight"
    (tensor,) = [t for t in GGUFReader(path, "r+").tensors if t.name == name]
    tensor.data[5, :2] = np.float16([np.nan]).view(np.uint8)
    tensor.data.flush()
    assert f"{name} holds nan" in refusal(path)


@full
@pytest.mark.parametrize(
    ("architecture", "name"),
    [("qwen2", "model.layers.1.mlp.down_proj.weight"), ("gemma", "model.norm.weight")],
)
def test_tensors_that_are_zero_on_purpose_pass(
    checkpoints, tmp_path, architecture, name
):
    with Server(damaged(checkpoints.tiny(architecture), tmp_path, name, 0)) as server:
        assert server.complete("Hello", ignore_eos=True).finish_reason == "length"


@full
@pytest.mark.parametrize(
    ("value", "message"), [(None, "lacks {}"), (torch.nan, "{} holds nan")]
)
def test_a_bad_fp8_projection(checkpoints, tmp_path, value, message):
    name = "model.layers.1.self_attn.k_proj.weight"
    model = damaged(
        write_fp8(checkpoints.tiny("qwen3"), tmp_path), tmp_path, name, value
    )
    assert message.format(name) in refusal(model, card="t4")
