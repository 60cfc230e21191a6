"""llama.cpp's own vocabulary files, and the ids that it expects of them."""

import json
import unicodedata
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from platform_plugins.quantization.gguf import splitting
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.folders import tokenizer_folder
from tests.support.gguf_converter import llama_cpp_source
from tests.support.gguf_models import llama_cpp

pytestmark = [pytest.mark.full, pytest.mark.serverless]
WITH_IDS = """command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe
llama-spm mpt phi-3 qwen2 qwen35 refact starcoder"""
TEXTS = ["Hello  world, it's 12345!", "  caf\u00e9 \u4f60\u597d\n\n\U0001f999 x"]


@pytest.fixture(scope="module")
def folder():
    return llama_cpp_source() / "models"


def load(path, tmp_path):
    return AutoTokenizer.from_pretrained(tokenizer_folder(GgufFile(path), tmp_path))


@pytest.mark.parametrize("name", WITH_IDS.split())
def test_the_expected_ids_and_back(folder, tmp_path, name):
    path = folder / f"ggml-vocab-{name}.gguf"
    tokenizer = load(path, tmp_path)
    between = "\n__ggml_vocab_test__\n"
    texts = (
        Path(f"{path}.inp").read_bytes().decode().removesuffix(between).split(between)
    )
    lines = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = list(map(int, line.split()))
        assert tokenizer.decode(ids) == text
        # Qwen's own tokenizer composes accents, and llama.cpp does not.
        if name not in splitting.COMPOSED or unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode(text, add_special_tokens=False) == ids


@pytest.mark.parametrize(
    "name", ["baichuan", "llama-spm", "deepseek-coder", "qwen2", "gemma-4"]
)
def test_markers_and_the_text_after_them(folder, tmp_path, name):
    path = folder / f"ggml-vocab-{name}.gguf"
    tokenizer = load(path, tmp_path)
    text = "".join(f"{text}{tokenizer.eos_token}" for text in TEXTS) + "ok"
    flags = ("--ids", "--no-escape", "--no-bos", "--prompt", text)
    expected = json.loads(llama_cpp("llama-tokenize", "--model", path, *flags))
    assert tokenizer.encode(text, add_special_tokens=False) == expected


@pytest.mark.parametrize("name", ["gpt-neox", "aquila"])
def test_a_vocabulary_that_names_no_rule_for_splitting(folder, tmp_path, name):
    path = folder / f"ggml-vocab-{name}.gguf"
    assert "tokenizer.ggml.pre" not in GgufFile(path).metadata
    text = " ".join(TEXTS) + " f(x) = 1234567 + [2.5]; // $a<=b"
    flags = ("--ids", "--no-escape", "--no-bos", "--prompt", text)
    expected = json.loads(llama_cpp("llama-tokenize", "--model", path, *flags))
    assert load(path, tmp_path).encode(text, add_special_tokens=False) == expected


def test_phi3s_markers_swallow_the_space_after_them(folder, tmp_path):
    path = folder / "ggml-vocab-phi-3.gguf"
    text = "<|user|>\nHi there<|end|>\n<|assistant|>\n 1<|endoftext|>\nok"
    flags = ("--ids", "--no-escape", "--no-bos", "--prompt", text)
    expected = json.loads(llama_cpp("llama-tokenize", "--model", path, *flags))
    assert load(path, tmp_path).encode(text, add_special_tokens=False) == expected
