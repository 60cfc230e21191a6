"""A file's types and metadata that change the arithmetic are followed, or refused."""

import gguf
import pytest
import torch

from platform_plugins.kernels.quantized.dequantize import dequantize
from platform_plugins.quantization.gguf import nvfp4
from tests.support import gguf_converted
from tests.support.folders import last_line
from tests.support.gguf_converter import convert
from tests.support.gguf_writer import rewrite_gguf
from tests.support.layers import blames_a_layer
from tests.support.machines import SMALL, full
from tests.support.modelopt_export import export_nvfp4
from tests.support.models import random_prompt, tiny_model
from tests.support.oracle import assert_greedy
from tests.support.server import Server


def answer(path, env, *flags, **options):
    with Server(path, *SMALL, *flags, env=env) as server:
        options |= {"logprobs": 0, "ignore_eos": True}
        return server.complete(random_prompt(20, 0), 6, **options), server.log


@full
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_an_f16_file_is_served_in_float16(files, env, family):
    path = files.quantized(family, "F16")
    choice, log = answer(path, env)
    assert "dtype=torch.float16" in log
    assert_greedy(files.dequantized(family, path), choice, "float16")
    _, log = answer(path, env, "--no-headroom")
    assert "dtype=torch.bfloat16" in log
    assert "may be rounded to bfloat16, since headroom is off" in log


@full
@pytest.mark.parametrize(
    ("key", "value"),
    [("prism.hadamard.version", 1), ("qwen3moe.expert_group_count", 2)],
)
def test_a_refused_key(files, env, tmp_path, key, value):
    path = rewrite_gguf(files.floats("qwen3_moe"), tmp_path / "m.gguf", {key: value})
    assert f"{key} is {value}; it must be absent" in last_line(path, env=env)


@full
def test_an_unknown_key_is_named(files, env, tmp_path):
    path = rewrite_gguf(files.floats("qwen3"), tmp_path / "m.gguf", {"qwen3.novel": 2})
    assert "The GGUF file has qwen3.novel, which" in answer(path, env)[1]


@full
def test_suppressed_tokens_are_never_sampled(files, env, tmp_path):
    key, lower_half = "tokenizer.ggml.suppress_tokens", list(range(160))
    path = rewrite_gguf(files.floats("qwen3"), tmp_path / "m.gguf", {key: lower_half})
    assert min(answer(files.floats("qwen3"), env)[0].token_ids) < 160
    assert min(answer(path, env, "--dtype=float32")[0].token_ids) >= 160


@pytest.mark.serverless
def test_nvfp4_blocks_have_the_values_that_gguf_gives_them():
    torch.manual_seed(0)
    rows = torch.randint(256, (64, 8, 36), dtype=torch.uint8)
    rows[..., :4] &= 0x7F
    rows = rows.flatten(1)
    wanted = gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType.NVFP4)
    values = dequantize(nvfp4.repack(rows, torch.tensor(0.25)))
    assert torch.equal(values, torch.tensor(wanted) / 4)


@full
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_modelopts_nvfp4_through_llama_cpps_converter(env, tmp_path, family):
    tokenizer = gguf_converted.gpt2_tokenizer(tmp_path)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 128, "norm_topk_prob": True}
    sizes["moe_intermediate_size"] = 128
    exported, twin = export_nvfp4(tiny_model(family, **sizes), tokenizer, tmp_path)
    path = convert(exported, tmp_path / "model.gguf", "--outtype", "f32")
    for flags in ((), ("-tp", 2)):
        choice, log = answer(path, env, "--dtype=float32", *flags)
        assert_greedy(twin, choice, "float32")
        assert not blames_a_layer(log)
