"""Writes what a file says about its model as the folders that vLLM reads.

Everything in vLLM that reads a config or a tokenizer then works unchanged, in every
process, and a vocabulary is converted only once.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from gguf import Keys

from platform_plugins import __version__
from platform_plugins.log import get_logger
from platform_plugins.quantization.gguf.file import GgufFile, naming
from platform_plugins.quantization.gguf.generation_config import (
    sampling_defaults,
    special_token_ids,
)
from platform_plugins.quantization.gguf.keys import check_unread
from platform_plugins.quantization.gguf.model_config import model_config
from platform_plugins.quantization.gguf.pooling import pooling_files
from platform_plugins.quantization.gguf.splitting import PATTERNS
from platform_plugins.quantization.gguf.vision import multimodal_files
from platform_plugins.quantization.gguf.weights import plan_weights

logger = get_logger(__name__)

# vLLM looks for a model beside a tokenizer. Finding none, it logs errors, waits and
# tries again. This type leaves the tokenizer's class to tokenizer_config.json.
_ANY_MODEL = {"config.json": {"model_type": "llama"}}


def config_folder(file: GgufFile, cache: Path, mmproj: GgufFile | None = None) -> Path:
    """Also refuses a file whose tensors disagree with its own metadata."""
    with naming(file.path):
        config = model_config(file)
        plan_weights(file, SimpleNamespace(**config))
        tokens = special_token_ids(file.metadata, config["vocab_size"])
        files = {
            "config.json": config | tokens,
            "generation_config.json": sampling_defaults(file.metadata) | tokens,
            **pooling_files(file.metadata),
        }
        check_unread(file.metadata)
    if mmproj:
        files |= multimodal_files(file, mmproj, config | tokens)
    # The digest covers the tensors' types, and so keeps compiled code apart too.
    return _cached(cache, "config", [file.digest, files], lambda: files)


def tokenizer_folder(file: GgufFile, cache: Path) -> Path:
    def convert() -> dict[str, Any]:
        from platform_plugins.quantization.gguf.tokenizer import tokenizer_files

        with naming(file.path):
            return tokenizer_files(file.metadata) | _ANY_MODEL

    metadata = file.metadata
    names_no_rule = metadata.get(Keys.Tokenizer.PRE) in (None, "default")
    if names_no_rule and metadata.get(Keys.Tokenizer.MODEL) == "gpt2":
        logger.warning(
            "%s does not say how to split text (%s), so llama.cpp's default rule is "
            "used. If the original differs, give it with --tokenizer.",
            *(file.path, Keys.Tokenizer.PRE),
        )
    key = [file.digest, __version__, version("tokenizers"), _ANY_MODEL, PATTERNS]
    return _cached(cache, "tokenizer", key, convert)


def _cached(
    cache: Path, kind: str, key: object, build: Callable[[], dict[str, Any]]
) -> Path:
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    folder = cache / f"{kind}-{digest[:24]}"
    seal = folder / "complete"
    if seal.exists() and seal.read_bytes() == _digest(folder):
        return folder
    if seal.exists():
        logger.warning("%s is damaged, and is built again.", folder)
    files = build()
    folder.mkdir(parents=True, exist_ok=True)
    # Several servers may start at once, so each file appears whole.
    with tempfile.TemporaryDirectory(dir=cache) as staging:
        for name, content in files.items():
            for root in (staging, folder):
                Path(root, name).parent.mkdir(exist_ok=True)
            Path(staging, name).write_text(json.dumps(content))
        Path(staging, seal.name).write_bytes(_digest(Path(staging)))
        for name in (*files, seal.name):
            os.replace(Path(staging, name), folder / name)
    return folder


def _digest(folder: Path) -> bytes:
    contents = [path.read_bytes() for path in sorted(folder.rglob("*.json"))]
    return hashlib.sha256(b"\0".join(contents)).hexdigest().encode()
