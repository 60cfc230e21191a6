"""The converter's files, as older converters wrote them, and with faults."""

import pytest
import torch
from safetensors.torch import load_file

from platform_plugins.quantization.gguf.file import GgufFile
from tests.gguf_files.test_bad_files import refusal
from tests.gguf_files.test_weights import restore
from tests.support.gguf_writer import rewrite_gguf

pytestmark = [pytest.mark.full, pytest.mark.serverless]
PATTERN = "attention.sliding_window_pattern"


def assert_same_model(path, original, cache):
    config, tensors = restore(path, cache)
    wanted, expected = restore(original, cache)
    assert config.to_diff_dict() == wanted.to_diff_dict()
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)


def test_qwen3_next_with_its_inputs_in_one_tensor(converted, tmp_path):
    source = converted.floats("qwen3next")
    weights = load_file(converted.checkpoint("qwen3next") / "model.safetensors")
    fused = weights["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    changes = {
        "blk.0.ssm_in.weight": fused,
        "blk.0.attn_qkv.weight": None,
        "blk.0.attn_gate.weight": None,
    }
    path = rewrite_gguf(source, tmp_path / "old.gguf", changes)
    assert_same_model(path, source, tmp_path)


def test_gemma4_with_keys_and_values_in_layers_that_share_a_cache(converted, tmp_path):
    source = converted.floats("gemma4-e")
    file = GgufFile(source)
    changes = {
        f"blk.{layer + 2}.{name}.weight": torch.ones(
            file.tensors[f"blk.{layer}.{name}.weight"].shape
        )
        for layer in (0, 1)
        for name in ("attn_k", "attn_v", "attn_k_norm")
    }
    path = rewrite_gguf(source, tmp_path / "old.gguf", changes)
    assert_same_model(path, source, tmp_path)


def test_gpt_oss_without_yarns_settings(converted, tmp_path):
    source = converted.floats("gpt-oss")
    settings = ("truncate", "beta_fast", "beta_slow")
    changes = {f"gpt-oss.rope.scaling.yarn_{name}": None for name in settings}
    path = rewrite_gguf(source, tmp_path / "old.gguf", changes)
    assert_same_model(path, source, tmp_path)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("gemma4-e", PATTERN, [True] * 4, "and false for the last"),
        ("gemma4-e", "attention.shared_kv_layers", 3, "is 3; it must be an integer"),
        ("gemma4-e", "feed_forward_length", [512, 512, 512, 1024], "or twice that"),
        ("gemma4-e", "rope.dimension_count", 32, "is 32; it must be 128"),
        ("gemma4-moe", "attention.head_count_kv", [2, 1, 4, 1], "one divisor of 8"),
        ("gemma4-moe", "attention.head_count_kv", [2, 0, 2, 0], "must be positive"),
        ("gpt-oss", "attention.layer_norm_rms_epsilon", 1e-6, "it must be 1e-05"),
        ("gpt-oss", PATTERN, 3, "is 3; it must be 2"),
        ("gpt-oss", "rope.scaling.type", "linear", "it must be yarn"),
        ("gpt-oss", "rope.scaling.yarn_attn_factor", 2.0, "is 2.0; it must be absent"),
        ("qwen3next", "ssm.time_step_rank", 3, "is 3; it must be a multiple of 2"),
        ("phi3-long", "rope.scaling.type", "yarn", "is 'yarn'; it must be longrope"),
        ("glm4", "rope.dimension_sections", [4, 6, 6, 0], "GLM-4's vision models"),
        ("glm4", "rope.dimension_count", 31, "is 31; it must be even"),
    ],
)
def test_a_bad_field_is_named(converted, tmp_path, name, key, value, message):
    source = converted.floats(name)
    key = f"{GgufFile(source).metadata.architecture}.{key}"
    found = refusal(rewrite_gguf(source, tmp_path / "bad.gguf", {key: value}))
    assert f"{key} is " in found
    assert message in found


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("gemma4-e", "rope_freqs.weight", None, "its rotary embedding needs"),
        ("gemma4-e", "rope_freqs.weight", torch.arange(1.0, 65), "it must be ones"),
        ("gemma4-e", "per_layer_token_embd.weight", None, "a gemma4 model of 4 layers"),
        ("gemma4-moe", "blk.2.ffn_down_exps.scale", torch.ones(3), "needs [4]"),
        ("gpt-oss", "blk.1.attn_sinks.weight", None, "a gpt-oss model of 2 layers"),
        ("gpt-oss", "blk.0.ffn_up_exps.bias", torch.ones(4, 64), "needs [4, 128]"),
        ("qwen3next", "blk.0.ssm_ba.weight", torch.ones(4, 256), "needs [8, 256]"),
        ("phi3-long", "rope_factors_long.weight", None, "its rotary embedding needs"),
        ("phi3-long", "rope_factors_short.weight", torch.zeros(24), "must be positive"),
        ("phi3-long", "blk.0.ffn_up.weight", torch.ones(512, 256), "needs [1024, 256]"),
        ("glm4", "blk.1.attn_k.bias", None, "a glm4 model of 2 layers needs"),
    ],
)
def test_a_bad_tensor_is_named(converted, tmp_path, name, key, value, message):
    path = rewrite_gguf(converted.floats(name), tmp_path / "bad.gguf", {key: value})
    found = refusal(path)
    assert key in found
    assert message in found
