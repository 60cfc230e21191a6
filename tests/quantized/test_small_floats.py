"""FP8, MXFP4, NVFP4 and auto-round, against each writer's own dequantization."""

import json

import pytest
import torch

from platform_plugins.kernels.quantized.dequantize import dequantize
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.formats import nvfp4
from platform_plugins.quantization.formats.fp8 import Fp8Format
from platform_plugins.quantization.formats.mxfp4 import Mxfp4Format
from platform_plugins.quantization.layers.collector import Collector, split_input
from tests.quantized.test_serving import PROMPTS, check
from tests.support import overflows
from tests.support.machines import SMALL, full
from tests.support.models import random_prompt
from tests.support.npu import CARD
from tests.support.oracle import mean_kl
from tests.support.quantize import Scheme, plain_smollm2, write_quantized
from tests.support.rewriting import rewritten
from tests.support.server import PROBE, Server, startup_error
from tests.support.small_floats import Floats

BLOCKS, MXFP4, NVFP4 = Floats("FP8_BLOCK", "fp8"), Floats("MXFP4"), Floats("NVFP4")
MODELOPT = Floats("NVFP4", "modelopt")
FORMATS = {
    Floats("FP8"): Fp8Format(),
    Floats("FP8_DYNAMIC"): Fp8Format(),
    BLOCKS: Fp8Format((128, 128)),
    MXFP4: Mxfp4Format(),
    NVFP4: nvfp4.COMPRESSED,
    MODELOPT: nvfp4.MODELOPT,
}
SHAPE = (200, 576)  # neither side is a whole number of FP8's blocks
TEXT = (
    "The lighthouse keeper wrote the day's weather in his log, wound the clock, and "
    "climbed the 112 steps to light the lamp.\n\n"
    "def mean(xs):\n    return sum(xs) / len(xs)"
)


def sample(scheme):
    torch.manual_seed(0)
    return scheme.quantize(torch.randn(SHAPE) * torch.rand(SHAPE[1]) ** 4)


def decode(scheme, tensors):
    collector = Collector()
    results = [
        collector.add(0, FORMATS[scheme], *item, SHAPE) for item in tensors.items()
    ]
    (weight,) = filter(None, results)
    return weight


@pytest.mark.parametrize("scheme", FORMATS, ids=str)
def test_decodes_as_its_writer_does(scheme):
    tensors, expected = sample(scheme)
    weight = decode(scheme, tensors)
    torch.testing.assert_close(dequantize(weight), expected, rtol=3e-7, atol=0)
    third = dequantize(split_input(weight, 1, 3))
    assert torch.equal(third, dequantize(weight)[:, 192:384])
    assert weight.nbytes <= 1.1 * sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize(
    ("scheme", "name", "change", "message"),
    [
        (BLOCKS, "weight_scale_inv", torch.t, r"\[5, 2\].*128 x 128 needs \[2, 5\]"),
        (
            BLOCKS,
            "weight",
            torch.Tensor.half,
            "float16, but must be torch.float8_e4m3fn",
        ),
        (Floats("FP8_DYNAMIC"), "weight_scale", lambda t: t[:3], "each of 200 outputs"),
        (MXFP4, "weight_scale", torch.Tensor.float, "float32, but must be torch.uint8"),
        (NVFP4, "weight_scale", lambda t: t[:, ::2], r"\[200, 18\].*\[200, 36\]"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(scheme, name, change, message):
    tensors, _ = sample(scheme)
    with pytest.raises(CheckpointError, match=message):
        decode(scheme, tensors | {name: change(tensors[name])})


@pytest.mark.parametrize(
    ("architecture", "scheme", "flags"),
    [
        ("qwen3_moe", BLOCKS, ()),
        *(
            pytest.param(*case, marks=full)
            for case in [
                ("llama", Floats("FP8", "fp8"), ("--dtype=float32",)),
                ("qwen3", Floats("FP8_BLOCK"), ()),
                ("mixtral", Floats("FP8_DYNAMIC"), ("-tp", 2)),
                ("qwen3_moe", MXFP4, ("-tp", 2)),
                ("qwen3_moe", NVFP4, ("-tp", 2)),
                ("mixtral", MODELOPT, ()),
            ]
        ),
    ],
    ids=str,
)
def test_serves(checkpoints, tmp_path, architecture, scheme, flags):
    source = checkpoints.tiny(architecture)
    # In the usual middle one, two experts tie within float16's rounding of a router.
    prompts = [PROMPTS[0], random_prompt(20, seed=33), PROMPTS[2]]
    check(*write_quantized(source, tmp_path, scheme), *flags, prompts=prompts)


@full
def test_modelopts_settings_in_a_file_of_their_own(checkpoints, tmp_path):
    model, twin = write_quantized(checkpoints.tiny("qwen3"), tmp_path, MODELOPT)
    model = rewritten(model, tmp_path / "m", quantization_config=None)
    settings = {
        "quant_algo": "NVFP4",
        "group_size": 16,
        "kv_cache_quant_algo": None,
        "exclude_modules": ["lm_head"],
    }
    fields = {"producer": {"name": "modelopt"}, "quantization": settings}
    (model / "hf_quant_config.json").write_text(json.dumps(fields))
    check(model, twin)


@full
@pytest.mark.parametrize(
    ("card", "scheme", "kernel"),
    [
        ("rx7900", BLOCKS, "Using triton for fp8"),
        ("rx6800", NVFP4, "Using triton for nvfp4"),
        ("t4", MXFP4, "Using triton for MXFP4"),
        (CARD, MXFP4, "Using ascend for MXFP4"),
    ],
    ids=str,
)
def test_on_a_simulated_card(checkpoints, tmp_path, card, scheme, kernel):
    folders = write_quantized(checkpoints.tiny("qwen3"), tmp_path, scheme)
    # On a Radeon, vLLM has kernels of its own for these.
    flags = (*SMALL, "--gemm-kernel=triton") if card.startswith("rx") else SMALL
    assert kernel in check(*folders, *flags, prompts=PROMPTS[1:2], tokens=2, card=card)


@full
@pytest.mark.parametrize(
    ("scheme", "leaf"), [(BLOCKS, "weight"), (NVFP4, "weight_scale")], ids=str
)
def test_a_float8_nan_is_refused_by_name(checkpoints, tmp_path, scheme, leaf):
    name = f"model.layers.1.mlp.up_proj.{leaf}"

    def edit(tensors):
        tensors[name][3, 1] = torch.nan

    model, _ = write_quantized(checkpoints.tiny("qwen3"), tmp_path, scheme)
    assert f"{name} holds nan" in startup_error(rewritten(model, tmp_path / "m", edit))


@full
@pytest.mark.parametrize(
    ("packing", "scheme"),
    [
        ("auto_round:auto_gptq", Scheme("gptq", symmetric=True)),
        ("auto_round:auto_awq", Scheme("awq")),
        ("auto_round", Scheme("gptq", 8, v2=True)),
    ],
)
def test_auto_round(checkpoints, tmp_path, packing, scheme):
    folders = write_quantized(
        checkpoints.tiny("qwen3_moe"),
        tmp_path,
        scheme,
        {"1.self_attn.o_proj": None},
        quant_method="auto-round",
        packing_format=packing,
        sym=scheme.symmetric,
        extra_config={"model.layers.1.self_attn.o_proj": {"bits": 16}},
    )
    check(*folders)


@full
@pytest.mark.parametrize(
    ("scheme", "overflowing"),
    [(BLOCKS, False), (BLOCKS, True), (MXFP4, True), (NVFP4, True)],
    ids=str,
)
def test_smollm2(checkpoints, tmp_path, scheme, overflowing):
    source = overflows.smollm2(checkpoints) if overflowing else plain_smollm2(tmp_path)
    model, twin = write_quantized(source, tmp_path, scheme)
    with Server(model, "--max-logprobs", 64, *PROBE) as server:
        assert mean_kl(twin, server, TEXT) < 1e-4
        assert ("Headroom rescales" in server.log) == overflowing
        (loaded,) = server.probe("weight_bytes")
    assert loaded <= 1.15 * (model / "model.safetensors").stat().st_size
