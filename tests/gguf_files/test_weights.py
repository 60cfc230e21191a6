"""What the loader hands to a model is the source checkpoint, name for name."""

import gguf
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from platform_plugins.kernels.quantized.dequantize import dequantize
from platform_plugins.quantization.gguf.architectures.qwen_hybrid import TILED
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.folders import config_folder
from platform_plugins.quantization.gguf.format import GgufFormat, TiledHeadsFormat
from platform_plugins.quantization.gguf.rope import llama3_scaling
from platform_plugins.quantization.gguf.weights import plan_weights, stream_weights
from tests.support import gguf_models
from tests.support.gguf_models import FAMILIES, contents, dequantized_model
from tests.support.gguf_writer import rope_factors, write_gguf
from tests.support.models import random_prompt

pytestmark = pytest.mark.serverless


def restore(path, cache, keep_packed=True):
    """The file's config, and each tensor as a layer would multiply by it."""
    file = GgufFile(path)
    config = AutoConfig.from_pretrained(config_folder(file, cache))
    plan = plan_weights(file, config)
    stream = dict(stream_weights(file, plan, keep_packed, torch.float32))
    tensors = {name: t for name, t in stream.items() if ".qweight" not in name}
    for module in [n.removesuffix(".qweight") for n in stream if n.endswith("qweight")]:
        weight_format = GgufFormat()
        if module.endswith("out_proj") and getattr(config, TILED):
            heads = (config.linear_num_key_heads, config.linear_value_head_dim)
            weight_format = TiledHeadsFormat(*heads)
        parts = {name: stream[f"{module}.{name}"] for name in GgufFormat.tensor_names}
        kind = gguf.GGMLQuantizationType(int(parts["qweight_type"]))
        shape = gguf.quant_shape_from_byte_shape(parts["qweight"].shape, kind)
        weight = weight_format.decode(parts, *shape)
        values = dequantize(weight)
        if weight.input_order is not None:
            values = values[:, weight.input_order.argsort()]
        tensors[f"{module}.weight"] = values
    return config, tensors


def assert_same_function(config, tensors, expected, folder):
    """Transformers loads them as a checkpoint, and gives `expected`'s logits."""
    config.save_pretrained(folder)
    torch.save({n: t.clone() for n, t in tensors.items()}, folder / "pytorch_model.bin")
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    expected.set_attn_implementation("eager")
    prompt = torch.tensor([random_prompt(60, seed=0)])
    with torch.inference_mode():
        logits = [m(prompt).logits for m in (model, expected)]
    torch.testing.assert_close(*logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "preset"),
    [*((family, "Q4_K_M") for family in FAMILIES), ("qwen3_5_text", "Q8_0")],
)
def test_the_config_and_tensors_give_back_the_model(files, tmp_path, family, preset):
    path = files.quantized(family, preset)
    expected = dequantized_model(family, path)
    assert_same_function(*restore(path, tmp_path), expected, tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_of_floats_gives_back_the_model(files, tmp_path, family):
    restored = restore(files.floats(family), tmp_path, keep_packed=False)
    assert_same_function(*restored, gguf_models.source_model(family), tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_transformers_own_reader_finds_the_same_tensors(files, tmp_path, family):
    path = files.quantized(family, "Q4_K_M")
    config, tensors = restore(path, tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, config=config, dtype="float32"
    )
    torch.testing.assert_close(tensors, theirs.state_dict(), atol=0, rtol=0)


def test_any_part_of_a_split_file_gives_the_whole(files, tmp_path):
    path = files.quantized("llama", "Q4_K_M")
    parts = gguf_models.split(path, tmp_path)
    assert len(parts) > 2
    whole = restore(path, tmp_path)[1]
    for part in (parts[0], parts[-1]):
        torch.testing.assert_close(restore(part, tmp_path)[1], whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "fused", "parts"),
    [
        ("llama", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("qwen3_moe", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
        ("qwen3_5_text", "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        ("qwen3_5_text", "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
    ],
)
def test_fused_tensors_are_taken_apart(files, tmp_path, family, fused, parts):
    fields, tensors = contents(family)
    for suffix in ("weight", "bias"):
        if f"blk.0.{parts[0]}.{suffix}" in tensors:
            pieces = [tensors.pop(f"blk.0.{part}.{suffix}") for part in parts]
            axis = 1 if "exps" in fused else 0
            tensors[f"blk.0.{fused}.{suffix}"] = torch.cat(pieces, axis)
    path = write_gguf(tmp_path / "fused.gguf", fields, tensors)
    plain = restore(files.floats(family), tmp_path)[1]
    torch.testing.assert_close(restore(path, tmp_path)[1], plain, atol=0, rtol=0)


def test_a_multi_token_prediction_block_is_left_out(files, tmp_path):
    fields, tensors = contents("qwen3_5_text")
    fields |= {"{arch}.block_count": 3, "{arch}.nextn_predict_layers": 1}
    tensors["blk.2.nextn.enorm.weight"] = torch.ones(256)
    config, _ = restore(write_gguf(tmp_path / "mtp.gguf", fields, tensors), tmp_path)
    assert config.num_hidden_layers == 2


@pytest.mark.parametrize(
    ("head_dim", "theta", "factor", "low", "high", "length"),
    [
        (128, 5e5, 8, 1, 4, 8192),  # Llama 3.1
        (64, 5e5, 32, 1, 4, 8192),  # Llama 3.2
        (128, 1e4, 8, 1, 4, 65536),  # no frequency is divided by the whole factor
        (128, 1e6, 16, 2, 32, 4096),
        (32, 5e5, 4, 1, 2, 1000),  # one frequency on the slope
        (16, 5e5, 4, 1, 1.1, 1000),  # none
    ],
)
def test_rope_scaling_is_recovered_from_its_tensor(
    head_dim, theta, factor, low, high, length
):
    def factors(scaling):
        rope = {"rope_theta": theta, **scaling}
        config = AutoConfig.for_model(
            "llama",
            head_dim=head_dim,
            rope_parameters=rope,
            max_position_embeddings=2**17,
        )
        return rope_factors(config)

    original = {
        "rope_type": "llama3",
        "factor": float(factor),
        "low_freq_factor": float(low),
        "high_freq_factor": float(high),
        "original_max_position_embeddings": length,
    }
    recovered = llama3_scaling(factors(original), theta)
    torch.testing.assert_close(factors(recovered), factors(original), atol=0, rtol=2e-5)
    if length == 8192:
        assert recovered == original
