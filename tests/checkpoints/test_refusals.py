"""Checkpoints that contradict themselves, as in public reports, are refused by name."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import multimodal
from tests.support.machines import SMALL, full
from tests.support.models import damaged
from tests.support.oracle import assert_greedy
from tests.support.quantize import Scheme, write_fp8, write_quantized
from tests.support.rewriting import rewritten, to_fp8, without
from tests.support.server import Server, startup_error

GPTQ = Scheme("gptq", symmetric=True)


def refusal(model, *flags, card=None):
    last = startup_error(
        model, *(() if card else SMALL), *flags, card=card
    ).splitlines()[-1]
    assert re.search("CheckpointError|WrongShape", last), last
    return last


def slow(*values):
    return pytest.param(*values, marks=full)


@pytest.mark.parametrize(
    ("architecture", "field", "value", "sizes"),
    [
        ("qwen3", "intermediate_size", 96, r"mlp.*128.*96"),
        slow("llama", "intermediate_size", 160, r"mlp.*128.*160"),
        slow("qwen3", "vocab_size", 322, r"320.*322"),
        slow("llama", "vocab_size", 300, r"320.*300"),
        slow("qwen3", "hidden_size", 32, r"64.*32"),
        slow("llama", "num_key_value_heads", 1, r"k_proj.*64.*32"),
        slow("qwen3", "num_attention_heads", 2, r"_proj.*128.*64"),
        slow("qwen3", "head_dim", 16, r"k_norm.*32.*16"),
        slow("qwen3", "num_hidden_layers", 1, r"layers\.1.*2 or more.*has 1"),
        slow("llama", "num_hidden_layers", 3, r"layers\.2.*2 layers.*is 3"),
        slow("qwen3_moe", "moe_intermediate_size", 32, r"experts.*64.*32"),
        slow("mixtral", "num_local_experts", 3, r"(experts|gate).*4.*3"),
        slow("mixtral", "num_local_experts", 5, r"gate.*4.*5"),
        slow("gpt2", "n_positions", 512, r"wpe.*1024.*512"),
    ],
)
def test_a_size_that_is_not_the_tensors(
    checkpoints, tmp_path, architecture, field, value, sizes
):
    changes = {field: value, "layer_types": None}
    words = refusal(
        rewritten(checkpoints.tiny(architecture), tmp_path / "m", **changes)
    )
    assert field in words
    assert re.search(sizes, words), words


@full
def test_without_preflight_a_smaller_size_gives_wrong_text(checkpoints, tmp_path):
    source = checkpoints.tiny("qwen3")
    model = rewritten(source, tmp_path / "m", intermediate_size=96)
    with Server(model, *SMALL, "--no-preflight") as server:
        choice = server.complete([1, 2, 3], logprobs=0)
    with pytest.raises(AssertionError):
        assert_greedy(source, choice, "bfloat16")


@full
@pytest.mark.parametrize("card", [None, "h100"])
def test_a_size_of_a_quantized_model(checkpoints, tmp_path, card):
    model, _ = write_quantized(checkpoints.tiny("qwen3"), tmp_path, GPTQ)
    words = refusal(rewritten(model, tmp_path / "m", intermediate_size=64), card=card)
    assert "intermediate_size=64" in words
    assert "down_proj" in words


@pytest.mark.parametrize(
    ("sym", "bits", "card"),
    [(True, 4, None), slow(None, 8, None), slow(True, 4, "h100")],
)
def test_zero_points_that_contradict_sym(checkpoints, tmp_path, sym, bits, card):
    source, scheme = checkpoints.tiny("qwen3"), Scheme("gptq", bits=bits)
    model, _ = write_quantized(source, tmp_path, scheme, sym=sym)
    assert re.search("qzeros.*not symmetric.*sym", refusal(model, card=card))


@pytest.mark.parametrize("suffix", ["safetensors", slow("bin")])
def test_a_second_file_that_repeats_tensors(checkpoints, tmp_path, suffix):
    model = rewritten(checkpoints.tiny("qwen3"), tmp_path / "m")
    tensors = {n: t.clone() for n, t in load_file(model / "model.safetensors").items()}
    (model / "model.safetensors").unlink()
    save = torch.save if suffix == "bin" else save_file
    save(tensors, model / f"new.{suffix}")
    save({"model.norm.weight": torch.ones(64)}, model / f"old.{suffix}")
    assert re.search(
        f"new.{suffix} and .*old.{suffix} both hold model.norm", refusal(model)
    )


@full
@pytest.mark.parametrize("architecture", ["qwen3", "llama", "mixtral"])
@pytest.mark.parametrize("kind", ["FP8", "GPTQ"])
def test_quantized_tensors_with_no_settings(checkpoints, tmp_path, architecture, kind):
    model, edit = checkpoints.tiny(architecture), to_fp8("layers", "weight_scale")
    if kind == "GPTQ":
        model, edit = write_quantized(model, tmp_path, GPTQ)[0], None
    words = refusal(rewritten(model, tmp_path / "m", edit, quantization_config=None))
    assert re.search(f"{kind}.*no quantization_config", words), words


@full
def test_int4_experts_beside_fp8_attention(checkpoints, tmp_path):
    rules = {"dynamic": {"-:.*self_attn": {}}}
    source = checkpoints.tiny("qwen3_moe")
    model, _ = write_quantized(source, tmp_path, GPTQ, {"self_attn": None}, **rules)
    model = rewritten(model, tmp_path / "m", to_fp8("self_attn", "weight_scale_inv"))
    assert re.search("self_attn.*is in FP8.*gptq", refusal(model))


@full
@pytest.mark.parametrize(
    ("value", "fault"), [(None, "lacks {}"), (torch.nan, "{} holds nan")]
)
def test_an_fp8_scale(checkpoints, tmp_path, value, fault):
    name = "model.layers.1.self_attn.k_proj.weight_scale"

    def edit(tensors):
        tensors[name].fill_(value) if value else tensors.pop(name)

    model = rewritten(
        write_fp8(checkpoints.tiny("qwen3"), tmp_path), tmp_path / "m", edit
    )
    assert fault.format(name) in refusal(model, card="t4")


@full
def test_a_missing_bias(checkpoints, tmp_path):
    name = "model.layers.1.self_attn.k_proj.bias"
    assert f"lacks {name}" in refusal(
        damaged(checkpoints.tiny("qwen2"), tmp_path, name, None)
    )


@full
@pytest.mark.parametrize(
    "part", ["layers.0.self_attn.v_proj.weight", "linear_2.weight"]
)
def test_a_vision_encoder_that_lacks_a_projection(checkpoints, tmp_path, part):
    source, _, _ = multimodal.llava(checkpoints)
    tensors = load_file(source / "model.safetensors")
    (name,) = (n for n in tensors if n.endswith(part) and "language" not in n)
    model = rewritten(source, tmp_path / "m", without(name))
    assert re.search(
        f"lacks .*{part}", refusal(model, "--mm-encoder-attn-backend=TORCH_SDPA")
    )


@full
def test_a_draft_model(checkpoints, tmp_path):
    name, target = "model.layers.1.mlp.up_proj.weight", checkpoints.tiny("qwen3")
    flags = ("--speculative-config.method=draft_model", "--dtype=float16")
    flags += (
        f"--speculative-config.model={damaged(target, tmp_path, name, torch.nan)}",
    )
    flags += ("--speculative-config.num_speculative_tokens=2",)
    assert re.search(
        f"the draft model.*{name} holds nan", refusal(target, *flags, card="h100")
    )
