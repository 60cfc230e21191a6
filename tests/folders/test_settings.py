"""No quantization setting that changes the arithmetic is passed over in silence."""

import dataclasses
import json
import re

import pytest
import torch

from platform_plugins.quantization import keys
from tests.support.folders import last_line
from tests.support.machines import SMALL, full, on
from tests.support.modelopt_export import export_nvfp4
from tests.support.models import byte_tokenizer, random_prompt, tiny_model
from tests.support.oracle import assert_greedy
from tests.support.quantize import Scheme, write_quantized
from tests.support.rewriting import rewritten
from tests.support.server import Server
from tests.support.small_floats import Floats

GPTQ = Scheme("gptq", symmetric=True)
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
HADAMARD = {"rotation_config": {"block_size": 32, "hadamard_type": "hadamard"}}
OFFLINE = {
    "r1": True,
    "r2": True,
    "r3": False,
    "r4": False,
    "online_r1_rotation": False,
}


def slow(*values):
    return pytest.param(*values, marks=full)


def check(model, twin, *flags, card=None):
    sizes = () if card else SMALL
    with Server(model, "--dtype=float16", *sizes, *flags, card=card) as server:
        choice = server.complete(random_prompt(12, 0), 3, logprobs=0, ignore_eos=True)
        log = server.log
    assert_greedy(twin, choice, "float16")
    return log


@pytest.mark.parametrize(
    ("scheme", "settings", "key", "card"),
    [
        (GPTQ, {"rotation": "hadamard"}, "rotation", None),
        slow(GPTQ, {"rotation": "random"}, "rotation", "h100"),
        slow(Scheme("awq"), {"rotation": "hadamard"}, "rotation", None),
        slow(Scheme("awq"), {"backend": "llm-awq"}, "backend", None),
        slow(GPTQ, {"adapter": {"name": "lora", "path": "eora"}}, "adapter", None),
        slow(GPTQ, AUTO_ROUND | HADAMARD, "rotation_config", None),
        slow(
            GPTQ,
            AUTO_ROUND | {"extra_config": {"x": HADAMARD}},
            "rotation_config",
            None,
        ),
        slow(
            GPTQ,
            AUTO_ROUND | {"spinquant_config": OFFLINE | {"r4": True}},
            "spinquant_config",
            None,
        ),
        slow(
            Floats("NVFP4", "modelopt"),
            {"pre_quant_scale": True},
            "pre_quant_scale",
            None,
        ),
    ],
    ids=str,
)
def test_a_refused_key(checkpoints, tmp_path, scheme, settings, key, card):
    model, _ = write_quantized(checkpoints.tiny("qwen3"), tmp_path, scheme, **settings)
    assert re.search(f"{key} is .* in the quantization", last_line(model, card=card))


@full
def test_a_key_that_only_the_file_beside_has(checkpoints, tmp_path):
    model, _ = write_quantized(checkpoints.tiny("qwen3"), tmp_path, GPTQ)
    settings = GPTQ.config() | {"rotation": "hadamard"}
    (model / "quantize_config.json").write_text(json.dumps(settings))
    assert "rotation is 'hadamard' in quantize_config.json" in last_line(model)


@full
def test_keys_that_prove_nothing(checkpoints, tmp_path):
    settings = AUTO_ROUND | {"spinquant_config": OFFLINE, "rotation_config": None}
    pair = write_quantized(
        checkpoints.tiny("qwen3"), tmp_path, GPTQ, novel=1, **settings
    )
    assert re.search("The quantization settings have .*'novel'", check(*pair))


@pytest.mark.serverless
@full
def test_the_tables_have_every_key_of_the_writers_that_are_installed():
    from auto_round.compressors.base import SERIALIZATION_KEYS
    from auto_round.schemes import QuantizationScheme
    from compressed_tensors import QuantizationConfig
    from transformers import AwqConfig, FineGrainedFP8Config, GPTQConfig

    scheme = [field.name for field in dataclasses.fields(QuantizationScheme)]
    for table, written in (
        (keys.AUTO_ROUND, [*SERIALIZATION_KEYS, *scheme]),
        (keys.COMPRESSED_TENSORS, QuantizationConfig.model_fields),
        (keys.GPTQ, GPTQConfig(4).to_dict()),
        (keys.AWQ, AwqConfig().to_dict()),
        (keys.FP8, FineGrainedFP8Config().to_dict()),
    ):
        assert not [key for key in written if not table.knows(key)]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modelopt")
    return export_nvfp4(tiny_model("qwen3"), byte_tokenizer(), folder)


@on("ascend", quick=False)
def test_modelopts_default_export(exported, card):
    log = check(*exported, card=card)
    assert "kv_cache_scheme is set aside" in log
    assert "does not know" not in log


@full
def test_modelopts_older_file(exported, tmp_path):
    model = rewritten(exported[0], tmp_path / "m", quantization_config=None)
    assert "does not know" not in check(model, exported[1])


@full
def test_a_float8_cache_that_the_user_asks_for_is_still_refused(exported):
    assert "kv_cache_dtype" in last_line(exported[0], "--kv-cache-dtype=fp8")


@full
@pytest.mark.parametrize(
    ("strategy", "shape"), [("tensor", [1]), ("attn_head", [2, 1, 1])]
)
def test_a_cache_scheme_in_compressed_tensors(checkpoints, tmp_path, strategy, shape):
    def add_scales(tensors):
        for layer in (0, 1):
            for name in ("k_scale", "v_scale"):
                tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.full(
                    shape, 0.1
                )

    scheme = {"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": True}
    source = checkpoints.tiny("qwen3")
    model, twin = write_quantized(
        source, tmp_path, Floats("FP8"), kv_cache_scheme=scheme
    )
    check(rewritten(model, tmp_path / "m", add_scales), twin)


@full
@pytest.mark.parametrize("location", ["weight_input", "input"])
def test_a_transform_in_compressed_tensors(checkpoints, tmp_path, location):
    group = {
        "type": "hadamard",
        "apply": [{"targets": ["Linear"], "location": location}],
    }
    settings = {"transform_config": {"config_groups": {"R1": group}}}
    scheme = Scheme("compressed-tensors", symmetric=True)
    model, twin = write_quantized(
        checkpoints.tiny("qwen3"), tmp_path, scheme, **settings
    )
    if location == "input":
        assert "transform_config" in last_line(model)
    else:
        check(model, twin)


@full
@pytest.mark.parametrize(
    ("scheme", "card", "field"),
    [
        (Floats("NVFP4A16"), None, "ignore"),
        (Floats("NVFP4A16", "modelopt"), None, "ignore"),
        (Floats("FP8_DYNAMIC"), None, "ignore"),
        (Floats("FP8_DYNAMIC"), "rtx3090", "ignore"),
        (Scheme("compressed-tensors", symmetric=True), "h100", "ignore"),
    ],
    ids=str,
)
@pytest.mark.parametrize("module", ["1.mlp.down_proj", "1.self_attn"])
def test_plain_layers_that_no_list_exempts(
    checkpoints, tmp_path, scheme, card, field, module
):
    source = checkpoints.tiny("qwen3")
    model, _ = write_quantized(source, tmp_path, scheme, {module: None})
    words = last_line(model, card=card)
    assert re.search(f"{module}.* is not quantized.*{field}", words), words
