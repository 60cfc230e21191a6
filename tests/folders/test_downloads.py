"""Weights files that are broken, or are not a model's, are refused by name."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from platform_plugins.quantization.gguf.file import GgufFile
from tests.support.folders import POINTER, copy_of, last_line, shard, zero_bytes
from tests.support.gguf_models import GgufFiles
from tests.support.machines import SMALL, full, on
from tests.support.models import SMOLLM2, byte_tokenizer, tiny_model
from tests.support.oracle import assert_greedy
from tests.support.quantize import Scheme, write_quantized
from tests.support.rewriting import rewritten
from tests.support.server import Server


@pytest.fixture
def deep(checkpoints):
    def build():
        return tiny_model("llama", num_hidden_layers=6), byte_tokenizer()

    return checkpoints.save("six-layers", build)


def offset_of(file, name):
    with file.open("rb") as opened:
        size = int.from_bytes(opened.read(8), "little")
        return 8 + size + json.loads(opened.read(size))[name]["data_offsets"][0]


@full
def test_a_trained_model_with_half_a_shard(tmp_path):
    file = shard(model := copy_of(SMOLLM2, tmp_path / "m"), 3)[1]
    zero_bytes(file, file.stat().st_size // 2)
    with Server(model, "--guards", "off") as server:
        choice = server.complete("The capital of France is", logprobs=0)
    with pytest.raises(AssertionError):
        assert_greedy(SMOLLM2, choice, "bfloat16")
    assert f"{file} has a hole" in last_line(model)


@pytest.mark.parametrize(
    "flags",
    [(), *(pytest.param((flag, 2), marks=full) for flag in ("-tp", "-pp"))],
    ids=["alone", "tp", "pp"],
)
def test_a_hole_in_one_tensor(deep, tmp_path, flags):
    file = (model := copy_of(deep, tmp_path / "m")) / "model.safetensors"
    name = "model.layers.4.mlp.up_proj.weight"
    zero_bytes(file, offset_of(file, name) + 20_100, 8192)
    assert re.search(
        f"{file} has a hole.*8192 bytes of {name}", last_line(model, *flags)
    )


@full
def test_a_tail_that_starts_with_a_tensor(deep, tmp_path):
    file = shard(model := copy_of(deep, tmp_path / "m"), 3)[1]
    zero_bytes(file, offset_of(file, name := "model.layers.2.mlp.up_proj.weight"))
    assert re.search(f"{file} has a hole.*from {name} to its end", last_line(model))


@full
def test_a_hole_in_packed_integers(deep, tmp_path):
    model, _ = write_quantized(deep, tmp_path, Scheme("awq"))
    name, file = "model.layers.3.mlp.down_proj.qweight", model / "model.safetensors"
    zero_bytes(file, offset_of(file, name) + 1032, 2500)
    assert f"{file} has a hole" in last_line(model)


@full
@pytest.mark.parametrize("preset", ["Q4_K_M", "F16"])
def test_a_hole_in_a_gguf_file(tmp_path, preset):
    path = GgufFiles(tmp_path).quantized("qwen3", preset)
    start = GgufFile(path).tensors["blk.0.ffn_gate.weight"].offset
    zero_bytes(path, start + 4000, 1 << 17)
    assert re.search(f"{path} has a hole.*blk.0.ffn_", last_line(path))


def test_a_pruned_model_serves(deep, tmp_path):
    def prune(tensors):
        for name, tensor in tensors.items():
            if re.search(r"layers\.[34]\.|layers\.1\..*(o|down)_proj", name):
                tensor.zero_()
            elif "up_proj" in name or "embed" in name:
                tensor[-40:] = 0

    model = rewritten(deep, tmp_path / "m", prune)
    shard(model, 3)  # the second ends among the layers that are gone
    with Server(model, *SMALL, "--dtype", "float32") as server:
        assert_greedy(model, server.complete("Hello", logprobs=0), "float32")


@on("h100")
def test_a_git_lfs_pointer(checkpoints, tmp_path, card):
    file = copy_of(checkpoints.tiny("llama"), tmp_path / "m") / "model.safetensors"
    file.write_text(POINTER)
    assert f"{file} is only a Git LFS pointer" in last_line(file.parent, card=card)


@full
def test_dummy_weights_need_no_files(checkpoints, tmp_path):
    model = copy_of(checkpoints.tiny("llama"), tmp_path / "m")
    (model / "model.safetensors").write_text(POINTER)
    with Server(model, *SMALL, "--load-format", "dummy") as server:
        assert server.complete("Hello", ignore_eos=True).finish_reason == "length"


@full
@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_cut_file(checkpoints, tmp_path, suffix):
    model = copy_of(checkpoints.tiny("qwen2"), tmp_path / "m")
    if suffix == "bin":
        tensors, file = load_file(model / "model.safetensors"), model / "model.bin"
        torch.save(tensors, file)
        (model / "model.safetensors").unlink()
    else:
        file = shard(model, 3)[1]
    file.write_bytes(file.read_bytes()[:-1000])
    assert re.search(f"{file} .* is truncated or damaged", last_line(model))


@full
def test_a_missing_shard(checkpoints, tmp_path):
    file = shard(model := copy_of(checkpoints.tiny("llama"), tmp_path / "m"), 3)[1]
    file.unlink()
    assert file.name in last_line(model)


@full
@pytest.mark.parametrize(
    "keys", [["quantization"], ["quantization", "quantization_config"]]
)
def test_an_mlx_folder(checkpoints, tmp_path, keys):
    def pack(tensors):
        for name in [name for name in tensors if tensors[name].ndim == 2]:
            rows, columns = tensors[name].shape
            tensors[name] = torch.ones(rows, columns // 8, dtype=torch.uint32)
            for leaf in ("scales", "biases"):
                tensors[name.replace("weight", leaf)] = torch.ones(rows, columns // 64)

    settings = dict.fromkeys(keys, {"group_size": 64, "bits": 4})  # noqa: RUF024
    model = rewritten(checkpoints.tiny("llama"), tmp_path / "m", pack, **settings)
    assert "MLX's quantized format" in last_line(model)


@full
@pytest.mark.parametrize("saved", ["whole", "inner", "adapter"])
def test_a_lora_that_is_not_merged(checkpoints, tmp_path, saved):
    from peft import LoraConfig, get_peft_model

    settings = LoraConfig(target_modules=["q_proj", "v_proj"])
    tuned = get_peft_model(tiny_model("llama"), settings)

    def replace(tensors):
        tensors.clear()
        tensors |= (tuned if saved == "whole" else tuned.base_model.model).state_dict()

    if saved == "adapter":
        tuned.save_pretrained(model := tmp_path / "m")
    else:
        model = rewritten(checkpoints.tiny("llama"), tmp_path / "m", replace)
    assert re.search("LoRA adapter.*--enable-lora", last_line(model))
