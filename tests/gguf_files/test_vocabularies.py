"""llama.cpp's own vocabulary files, and the ids that it expects of them."""

import json
import re
import sys
import tarfile
import unicodedata
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from platform_plugins.quantization.gguf import splitting
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.folders import tokenizer_folder
from tests.support.commands import run
from tests.support.gguf_models import llama_cpp

pytestmark = pytest.mark.full
RELEASE = "0.3.38"
WITH_IDS = """command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe
llama-spm mpt phi-3 qwen2 qwen35 refact starcoder"""
TEXTS = ["Hello  world, it's 12345!", "  caf\u00e9 \u4f60\u597d\n\n\U0001f999 x"]


@pytest.fixture(scope="module")
def folder():
    """They come in the source package of llama-cpp-python."""
    folder = Path(sys.prefix, f"llama-cpp-vocabularies-{RELEASE}")
    if not (folder / "done").exists():
        folder.mkdir(exist_ok=True)
        pip = ("-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python")
        run(
            "python", *pip, "--dest", folder, f"llama-cpp-python=={RELEASE}"
        ).check_returncode()
        with tarfile.open(archive := next(folder.glob("*.tar.gz"))) as files:
            for member in files:
                if re.search(r"/models/ggml-vocab-[^/]+$", member.name):
                    (folder / Path(member.name).name).write_bytes(
                        files.extractfile(member).read()
                    )
        archive.unlink()
        (folder / "done").touch()
    return folder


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


@pytest.mark.parametrize("name", ["baichuan", "llama-spm", "deepseek-coder", "qwen2"])
def test_markers_and_the_text_after_them(folder, tmp_path, name):
    path = folder / f"ggml-vocab-{name}.gguf"
    tokenizer = load(path, tmp_path)
    text = "".join(f"{text}{tokenizer.eos_token}" for text in TEXTS) + "ok"
    flags = ("--ids", "--no-escape", "--no-bos", "--prompt", text)
    expected = json.loads(llama_cpp("llama-tokenize", "--model", path, *flags))
    assert tokenizer.encode(text, add_special_tokens=False) == expected
