"""Finds a tokenizer that has no vocabulary. Transformers builds one all the same."""

import json
from pathlib import Path
from typing import Any

from platform_plugins.quantization.files import AGAIN, describe_damage

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_OTHERS = ("spiece.model", "sentencepiece.bpe.model", "tekken.json", "*.tiktoken")
# An empty T5 or Gemma tokenizer has a piece or two besides its special tokens.
_FEWEST_PIECES = 4
_CURE = (
    "Copy the tokenizer's files into it, or name the original with --tokenizer. "
    "--skip-tokenizer-init serves token ids alone"
)


def why_empty(tokenizer: Any, source: str) -> str | None:
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    if len(tokenizer) - len(special) < _FEWEST_PIECES:
        files = dict.fromkeys(["tokenizer.json", *tokenizer.vocab_files_names.values()])
        return (
            f"its tokenizer has no vocabulary, since {source} lacks "
            f"{' or '.join(files)}. {_CURE}"
        )
    return None


def why_unreadable(folder: Path) -> str | None:
    """Of a tokenizer that failed to load."""
    files = [file for name in (*_VOCABULARIES, *_OTHERS) for file in folder.glob(name)]
    if not files:
        return f"{folder} has no vocabulary: no {', '.join(_VOCABULARIES)}. {_CURE}"
    for file in (*files, *folder.glob("merges.txt")):
        if damage := describe_damage(file) or _why_not_json(file):
            return damage
    if files == [folder / "vocab.json"] and not (folder / "merges.txt").exists():
        return f"{folder} has vocab.json, but lacks merges.txt. {_CURE}"
    return None


def _why_not_json(file: Path) -> str | None:
    if file.suffix != ".json":
        return None
    try:
        json.loads(file.read_bytes())
    except ValueError as error:
        return f"{file} is not valid JSON: {error}. {AGAIN}"
    return None
