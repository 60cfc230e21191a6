"""Quantized checkpoints through HTTP, against Transformers on the same weights."""

import codecs
import json

import pytest
from safetensors.torch import load_file, save_file

from tests.support.models import random_prompt
from tests.support.oracle import assert_greedy
from tests.support.quantize import Scheme, plain_smollm2, write_quantized
from tests.support.server import PROBE, Server, startup_error

full = pytest.mark.full
AWQ = Scheme("awq")
ACT_ORDER = Scheme("gptq", act_order=True)
PROMPTS = [random_prompt(length, seed=length) for length in (1, 20, 150)]


def check(quantized, dequantized, *flags, prompts=PROMPTS, tokens=12, **options):
    with Server(quantized, *flags, **options) as server:
        for choice in server.complete_together(
            prompts, tokens, logprobs=0, ignore_eos=True
        ):
            assert_greedy(dequantized, choice, "float16")
        return server.log


@full
@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("awq", group_size=64),
        Scheme("gptq", group_size=128, act_order=True),
        Scheme("compressed-tensors", symmetric=True),
    ],
    ids=lambda scheme: scheme.method,
)
def test_smollm2(tmp_path, scheme):
    quantized, dequantized = write_quantized(plain_smollm2(tmp_path), tmp_path, scheme)
    prompts = ["The capital of France is", "def fibonacci(n):"]
    with Server(quantized, *PROBE) as server:
        for choice in server.complete_together(prompts, 16, logprobs=0):
            assert_greedy(dequantized, choice, "float16")
        (loaded,) = server.probe("weight_bytes")
    assert loaded <= 1.15 * (quantized / "model.safetensors").stat().st_size


def test_gptq_with_every_option_and_its_settings_in_a_file(checkpoints, tmp_path):
    exceptions = {"0.self_attn.k_proj": {"bits": 8}, "1.mlp.up_proj": None}
    exceptions["down_proj"] = {"group_size": -1, "act_order": False, "symmetric": True}
    dynamic = {
        r"+:.*\.0\.self_attn\.k_proj": {"bits": 8},
        r"-:.*\.1\.mlp\.up_proj": {},
        r".*down_proj": {"group_size": -1, "sym": True},
    }
    folders = write_quantized(
        checkpoints.tiny("llama"),
        tmp_path,
        ACT_ORDER,
        exceptions,
        dynamic=dynamic,
        lm_head=True,
    )
    config = json.loads((folders[0] / "config.json").read_text())
    settings = config.pop("quantization_config")
    del settings["quant_method"]
    for name, fields in (("config.json", config), ("quantize_config.json", settings)):
        (folders[0] / name).write_bytes(codecs.BOM_UTF8 + json.dumps(fields).encode())
    check(*folders, "--fp32-reduce", "logits")


def test_awq_experts_with_modules_left_unconverted(checkpoints, tmp_path):
    skipped = ["gate", "layers.0.self_attn"]
    folders = write_quantized(
        checkpoints.tiny("mixtral"),
        tmp_path,
        AWQ,
        {"layers.0.self_attn": None},
        modules_to_not_convert=skipped,
    )
    check(*folders, "--quantization", "awq")


@full
@pytest.mark.parametrize(
    ("architecture", "scheme", "flags"),
    [
        ("qwen2", Scheme("compressed-tensors", 8, act_order=True), ("-tp", 2)),
        ("qwen3", AWQ, ("-tp", 4)),
        ("qwen3_moe", Scheme("compressed-tensors"), ("-tp", 2)),
        ("mixtral", ACT_ORDER, ("-tp", 2, "-ep")),
    ],
)
def test_under_tensor_parallel(checkpoints, tmp_path, architecture, scheme, flags):
    check(*write_quantized(checkpoints.tiny(architecture), tmp_path, scheme), *flags)


@full
@pytest.mark.parametrize(
    ("card", "scheme", "kernel"),
    [
        ("t4", AWQ, "Using HummingLinearKernel"),
        ("rx7900", ACT_ORDER, "Using triton for int4"),
    ],
)
def test_on_a_simulated_card(checkpoints, tmp_path, card, scheme, kernel):
    folders = write_quantized(checkpoints.tiny("qwen3"), tmp_path, scheme)
    assert kernel in check(*folders, prompts=PROMPTS[1:2], tokens=2, card=card)


@full
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            "-model.layers.1.self_attn.k_proj.scales",
            "qkv_proj (shard k): the checkpoint lacks its scales",
        ),
        (
            "-model.norm.weight",
            "the checkpoint lacks model.norm.weight",
        ),
        ("+model.layers.0.extra", "no module or parameter named 'layers.0.extra'"),
        ("truncated", "model.safetensors"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(
    checkpoints, tmp_path, damage, message
):
    folder, _ = write_quantized(checkpoints.tiny("qwen3"), tmp_path, AWQ)
    file = folder / "model.safetensors"
    tensors = {
        name: t.clone() for name, t in load_file(file).items() if f"-{name}" != damage
    }
    if damage.startswith("+"):
        tensors[damage[1:]] = tensors["model.norm.weight"].clone()
    save_file(tensors, file)
    if damage == "truncated":
        file.write_bytes(file.read_bytes()[:-1000])
    errors = [line for line in startup_error(folder).splitlines() if "rror" in line]
    assert any(message in line for line in errors), errors
