"""A bad file is refused from its header, with the culprit and what would work."""

import random
import struct
import time
import tracemalloc

import pytest
import torch

from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.folders import config_folder, tokenizer_folder
from tests.support import gguf_models
from tests.support.gguf_models import contents
from tests.support.gguf_writer import write_gguf

pytestmark = pytest.mark.serverless

NORM = "blk.1.ffn_norm.weight"
HUGE = struct.pack("<Q", 2**62)


def load(path):
    file = GgufFile(path)
    config_folder(file, path.parent / "cache")
    tokenizer_folder(file, path.parent / "cache")


def refusal(path):
    with pytest.raises(CheckpointError) as caught:
        load(path)
    assert str(caught.value).startswith(f"Cannot load {path.parent}")
    return str(caught.value)


def without_none(values):
    return {name: value for name, value in values.items() if value is not None}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lacks {NORM}, which a llama model of 2 layers needs"),
        ({"blk.0.extra.weight": torch.ones(8)}, "blk.0.extra.weight, which a llama"),
        ({NORM: torch.ones(255)}, f"{NORM} has shape [255], but the model's"),
        ({NORM: torch.ones(256).int()}, f"{NORM} has type I32; these work: F32, F16"),
        ({"rope_freqs.weight": torch.ones(5)}, "must be F32 of shape [32]"),
        ({"rope_freqs.weight": torch.arange(1.0, 33)}, "not Llama 3.1's RoPE scaling"),
        ({"rope_freqs.weight": torch.zeros(32)}, "not Llama 3.1's RoPE scaling"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, changes, message):
    fields, tensors = contents("llama")
    path = write_gguf(tmp_path / "bad.gguf", fields, without_none(tensors | changes))
    assert message in refusal(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (
            "general.architecture",
            "mamba",
            "is 'mamba'; it must be one of llama, mistral3",
        ),
        ("{arch}.embedding_length", None, "llama.embedding_length is missing"),
        ("{arch}.embedding_length", "256", "is '256'; it must be an integer"),
        ("{arch}.feed_forward_length", 768, "shape [512, 256], but the model's"),
        ("{arch}.block_count", 1, "which a llama model of 1 layers would leave unused"),
        ("{arch}.block_count", 2**32 - 1, "llama.block_count is 4294967295"),
        ("{arch}.context_length", 2**32 - 1, "llama.context_length is 4294967295"),
        ("{arch}.attention.head_count", 0, "head_count is 0"),
        ("{arch}.attention.head_count_kv", 3, "is 3; it must be a divisor of 8"),
        ("{arch}.attention.layer_norm_rms_epsilon", float("nan"), "epsilon is nan"),
        ("{arch}.attention.causal", False, "causal is False"),
        ("{arch}.rope.dimension_count", 32, "is 32; it must be 64"),
        ("{arch}.rope.scaling.type", "longrope", "must be none, linear or yarn"),
        ("tokenizer.ggml.eos_token_id", 320, "is 320; it must be an integer from 0 to"),
        ("tokenizer.ggml.token_type", [1, 1], "(2 values); it must be an array of 320"),
        ("tokenizer.ggml.model", "rwkv", "give the original's with --tokenizer"),
        ("tokenizer.ggml.pre", "novel", "give the original's with --tokenizer"),
        ("tokenizer.ggml.merges", ["a z"], "tokenizer.ggml.merges has 'a z'"),
    ],
)
def test_a_bad_field_is_named(tmp_path, key, value, message):
    fields, tensors = contents("llama")
    fields = without_none(fields | {key: value})
    assert message in refusal(write_gguf(tmp_path / "bad.gguf", fields, tensors))


def overwritten(data, after, skip, patch):
    start = data.index(after.encode()) + len(after) + skip
    return data[:start] + patch + data[start + len(patch) :]


@pytest.mark.parametrize(
    ("after", "skip", "patch", "message"),
    [
        ("", 0, b"version https://", "git lfs pull"),
        ("GGUF", 0, b"\0\0\0\3", "little-endian versions 2 and 3 work"),
        ("GGUF", 4, HUGE, f"the number of tensors is {2**62}"),
        ("GGUF", 12, HUGE, f"the number of metadata fields is {2**62}"),
        ("GGUF", 20, HUGE, f"the length of the name of field 0 is {2**62}"),
        ("general.architecture", 0, b"\x63", "general.architecture has value type 99"),
        ("general.architecture", 4, HUGE, f"general.architecture needs {2**62} bytes"),
        ("general.architecture", 4, struct.pack("<Q", 2**30), "a whole header can"),
        ("ggml.tokens", 4, b"\x09", "flat array"),
        ("ggml.tokens", 8, struct.pack("<Q", 2**28), "ggml.tokens is 268435456"),
        (NORM, 0, b"\xff" * 4, f"the number of dimensions of {NORM} is 4294967295"),
        (NORM, 4, HUGE, f"{NORM}, of shape [{2**62}], ends at byte"),
        (NORM, 4, bytes(8), f"{NORM} has shape [0]"),
        (NORM, 12, b"\xfa", f"{NORM} has type 250; these work: F32"),
        (NORM, 16, bytes(8), "after the data that ends at byte"),
        ("blk.1.ffn_nor", -9, b"0", "blk.0.ffn_norm.weight appears twice"),
    ],
)
def test_a_damaged_header_costs_nothing(files, tmp_path, after, skip, patch, message):
    path = tmp_path / "bad.gguf"
    with path.open("wb") as file:
        file.write(overwritten(files.floats("llama").read_bytes(), after, skip, patch))
        file.truncate(2**32)  # sparse: the file's size alone must not be the bound
    tracemalloc.start()
    started = time.process_time()
    try:
        assert message in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    assert time.process_time() - started < 1


@pytest.mark.parametrize(
    ("size", "culprit"),
    [(0, "the signature"), (2000, "tokenizer.ggml.tokens"), (-1, "rope_freqs.weight")],
)
def test_a_truncated_file_says_where_it_ends(files, tmp_path, size, culprit):
    path = tmp_path / "cut.gguf"
    path.write_bytes(files.floats("llama").read_bytes()[:size])
    assert culprit in refusal(path)
    assert f"only {path.stat().st_size}. It is truncated" in refusal(path)


def test_a_split_file_needs_each_part_in_its_place(files, tmp_path):
    first, second, third, *rest = gguf_models.split(files.floats("llama"), tmp_path)
    second.unlink()
    assert f"{second}: part 2 of {3 + len(rest)} is missing" in refusal(first)
    third.rename(second)
    assert f"{second}: split.no is 2; it must be 1" in refusal(first)
    assert "must keep names like" in refusal(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_moe_text"])
def test_random_damage_is_refused_or_harmless(files, tmp_path, family):
    original = files.floats(family)
    end = min(tensor.offset for tensor in GgufFile(original).tensors.values())
    header = original.read_bytes()[:end]
    vocabulary = range(header.index(b"ggml.tokens") + 40, header.index(b"ggml.merges"))
    places = [i for i in range(end) if i not in vocabulary or i % 16 == 0]
    path = tmp_path / "fuzzed.gguf"
    path.write_bytes(original.read_bytes())
    chance = random.Random(0)
    refused = 0
    for _ in range(500):
        with path.open("r+b") as file:
            file.write(header)
            for _ in range(chance.choice([1, 1, 3])):
                file.seek(chance.choice(places))
                byte = chance.choice([0, 1, 7, 8, 9, 255, chance.randrange(256)])
                file.write(bytes([byte]) * chance.choice([1, 1, 1, 4, 8]))
        try:
            load(path)
        except CheckpointError:
            refused += 1
    assert 250 < refused < 500
