"""The tokenizer files that a file's metadata describes.

Transformers builds the tokenizer. What it leaves at GPT-2's or Llama 2's defaults is
then set as the original has it.
"""

import json
from typing import Any

from gguf import Keys
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf import convert_gguf_tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import (
    GGUF_PRE_TOKENIZER_SPLITS,
)

from platform_plugins.log import get_logger
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf.generation_config import token_id
from platform_plugins.quantization.gguf.metadata import Metadata

logger = get_logger(__name__)

_KEYS = Keys.Tokenizer
_SPECIAL_TOKENS = {
    "bos_token": _KEYS.BOS_ID,
    "eos_token": _KEYS.EOS_ID,
    "unk_token": _KEYS.UNK_ID,
    "pad_token": _KEYS.PAD_ID,
}
_OTHERWISE = "or else give the original's with --tokenizer"

# Values of `tokenizer.ggml.pre`, which names a byte-level vocabulary's family.
_PLAIN = {"default", "gpt-2"}
_SINGLE_DIGITS = {"smollm", "starcoder", "refact"}
_COMPOSED = {"qwen2", "qwen35", "deepseek-r1-qwen"}
# These start with BOS unless told not to, and look a word up whole before merging.
_LIKE_LLAMA3 = {"llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral"}


def tokenizer_files(metadata: Metadata) -> dict[str, Any]:
    """The JSON content of each file, by name."""
    kind = metadata.get(_KEYS.MODEL)
    if kind not in ("gpt2", "llama"):
        raise metadata.refusal(_KEYS.MODEL, f"gpt2 or llama, {_OTHERWISE}")
    tokens = metadata.array(_KEYS.LIST, str)
    ids = {
        name: index
        for name, key in _SPECIAL_TOKENS.items()
        if (index := token_id(metadata, key, len(tokens))) is not None
    }
    family = metadata.text(_KEYS.PRE, "default")
    if kind == "gpt2":
        tokenizer = _byte_level(metadata, tokens, family)
    else:
        tokenizer = _sentencepiece(metadata, tokens)

    add_bos = metadata.flag(_KEYS.ADD_BOS, kind == "llama" or family in _LIKE_LLAMA3)
    add_eos = metadata.flag(_KEYS.ADD_EOS, False)
    before = ["bos_token"] if add_bos and "bos_token" in ids else []
    after = ["eos_token"] if add_eos and "eos_token" in ids else []
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[
            {"id": name, "ids": [ids[name]], "tokens": [tokens[ids[name]]]}
            for name in before + after
        ],
    )

    content = json.loads(tokenizer.to_str())
    # Transformers' classes add their own special tokens, beyond the embedding table.
    added = content["added_tokens"]
    content["added_tokens"] = [token for token in added if token["id"] < len(tokens)]
    return {
        "tokenizer.json": content,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "chat_template": _chat_template(metadata),
            **{name: tokenizer.id_to_token(index) for name, index in ids.items()},
        },
    }


def _byte_level(metadata: Metadata, tokens: list[str], family: str) -> Tokenizer:
    known = _PLAIN | _SINGLE_DIGITS | set(GGUF_PRE_TOKENIZER_SPLITS)
    if family not in known:
        # Guessing would cut text into tokens that the model was not trained on.
        raise metadata.refusal(
            _KEYS.PRE, f"one of {', '.join(sorted(known))}, {_OTHERWISE}"
        )
    if family == "default":
        logger.warning(
            "The GGUF file does not say how to split text (%s), so GPT-2's rule is "
            "used. If the original differs, give it with --tokenizer.",
            _KEYS.PRE,
        )
    merges = metadata.array(_KEYS.MERGES, str)
    vocabulary = set(tokens)
    for merge in merges:
        pair = merge.split(" ")
        if len(pair) != 2 or not vocabulary.issuperset([*pair, "".join(pair)]):
            raise CheckpointError(
                f"{_KEYS.MERGES} has {merge[:80]!r}; each must be two tokens that "
                f"join into a third, {_OTHERWISE}."
            )
    tokenizer = _convert(metadata, tokens, merges=merges, pre_tokenizer_type=family)
    if family in _SINGLE_DIGITS:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Digits(individual_digits=True),
                pre_tokenizers.ByteLevel(add_prefix_space=False),
            ]
        )
    if family in _COMPOSED:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.model.ignore_merges = family in _LIKE_LLAMA3
    return tokenizer


def _sentencepiece(metadata: Metadata, tokens: list[str]) -> Tokenizer:
    scores = metadata.array(_KEYS.SCORES, float, len(tokens))
    tokenizer = _convert(metadata, tokens, scores=scores)
    is_gemma = metadata.architecture.startswith("gemma")  # built without the prefix
    if not is_gemma and not metadata.flag(_KEYS.ADD_PREFIX, True):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme="never", split=False
        )
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
        )
    return tokenizer


def _convert(metadata: Metadata, tokens: list[str], **fields: Any) -> Tokenizer:
    fields |= {"tokenizer_type": metadata.text(_KEYS.MODEL), "tokens": tokens}
    if _KEYS.TOKEN_TYPE in metadata:
        fields["token_type"] = metadata.array(_KEYS.TOKEN_TYPE, int, len(tokens))
    return convert_gguf_tokenizer(metadata.architecture, fields)[0]


def _chat_template(metadata: Metadata) -> str | list[dict[str, str]] | None:
    prefix = f"{_KEYS.CHAT_TEMPLATE}."
    named = {
        key.removeprefix(prefix): metadata.text(key)
        for key in metadata.values
        if key.startswith(prefix)
    }
    default = metadata.text(_KEYS.CHAT_TEMPLATE, "")
    if not named:
        return default or None
    templates = {"default": default} | named
    return [{"name": name, "template": t} for name, t in templates.items() if t]
