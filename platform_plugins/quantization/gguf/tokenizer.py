"""The tokenizer files that a file's metadata describes."""

import json
import re
from typing import Any

from gguf import Keys, TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf import splitting
from platform_plugins.quantization.gguf.generation_config import token_id, token_types
from platform_plugins.quantization.gguf.metadata import Metadata

_KEYS = Keys.Tokenizer
_SPECIAL_TOKENS = {
    "bos_token": _KEYS.BOS_ID,
    "eos_token": _KEYS.EOS_ID,
    "unk_token": _KEYS.UNK_ID,
    "pad_token": _KEYS.PAD_ID,
}
_OTHERWISE = "or else give the original's with --tokenizer"
_WHOLE = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_NFC = "tokenizer.ggml.normalizer.nfc"
_SPACE = "\u2581"
# The file does not say that Phi-3's other markers swallow the white space after them.
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_files(metadata: Metadata) -> dict[str, Any]:
    """The JSON content of each file, by name."""
    kind = metadata.get(_KEYS.MODEL)
    if kind not in ("gpt2", "llama", "gemma4"):
        raise metadata.refusal(_KEYS.MODEL, f"gpt2, llama or gemma4, {_OTHERWISE}")
    tokens = metadata.array(_KEYS.LIST, str)
    ids = {
        name: index
        for name, key in _SPECIAL_TOKENS.items()
        if (index := token_id(metadata, key, len(tokens))) is not None
    }
    family = metadata.text(_KEYS.PRE, "default")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    is_phi3 = (metadata.architecture, kind) == ("phi3", "llama")
    added = [
        AddedToken(
            token,
            special=role != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and token not in _PHI3_KEEPS_SPACE_AFTER,
        )
        for token, role in zip(tokens, token_types(metadata, tokens), strict=True)
        if role in _WHOLE and token
    ]
    if kind == "gpt2":
        tokenizer = _byte_level(metadata, vocabulary, family, added)
    else:
        tokenizer = _sentencepiece(metadata, vocabulary, tokens)
    tokenizer.add_tokens(added)

    has_bos = kind != "gpt2" or family in splitting.STARTING_WITH_BOS
    # The first Gemma 4 files say not to, and llama.cpp overrules them too.
    add_bos = metadata.flag(_KEYS.ADD_BOS, has_bos) or kind == "gemma4"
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

    return {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "chat_template": _chat_template(metadata),
            **{name: tokenizer.id_to_token(index) for name, index in ids.items()},
        },
    }


def _byte_level(
    metadata: Metadata, vocabulary: dict[str, int], family: str, added: list[AddedToken]
) -> Tokenizer:
    if family not in splitting.PATTERNS:
        # Guessing would cut text into tokens that the model was not trained on.
        known = ", ".join(sorted(splitting.PATTERNS))
        raise metadata.refusal(_KEYS.PRE, f"one of {known}, {_OTHERWISE}")
    merges, whole_words = _merges(metadata, vocabulary), family in splitting.WHOLE_WORDS
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole_words))
    cuts = [
        pre_tokenizers.Split(Regex(p), "isolated") for p in splitting.PATTERNS[family]
    ]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    if metadata.flag(_NFC, family in splitting.COMPOSED):
        tokenizer.normalizer = normalizers.NFC()
    # An added token is plain text, but the decoder would read Latin-1 as bytes.
    letters = bytes_to_unicode()
    steps = [
        decoders.Replace(
            Regex(rf"\A{re.escape(text)}\z"), "".join(letters[b] for b in text.encode())
        )
        for text in (token.content for token in added)
        if not text.isascii() and set(text) <= set(letters.values())
    ]
    last = decoders.ByteLevel()
    tokenizer.decoder = decoders.Sequence([*steps, last]) if steps else last
    return tokenizer


def _sentencepiece(
    metadata: Metadata, vocabulary: dict[str, int], tokens: list[str]
) -> Tokenizer:
    if metadata.get(_KEYS.MODEL) == "gemma4":
        merges = _merges(metadata, vocabulary)
    else:
        scores = metadata.array(_KEYS.SCORES, float, len(tokens))
        merges = generate_merges(vocabulary, dict(zip(tokens, scores, strict=True)))
    unknown = tokens[token_id(metadata, _KEYS.UNK_ID, len(tokens)) or 0]
    model = models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True)
    tokenizer = Tokenizer(model)
    before: list[Any] = [normalizers.Replace(" ", _SPACE)]
    after = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.flag(_KEYS.ADD_PREFIX, not metadata.architecture.startswith("gemma")):
        before.insert(0, normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(before)
    tokenizer.decoder = decoders.Sequence(after)
    return tokenizer


def _merges(metadata: Metadata, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    pairs = []
    for merge in metadata.array(_KEYS.MERGES, str):
        left, _, right = merge.partition(" ")
        if not all(piece in vocabulary for piece in (left, right, left + right)):
            raise CheckpointError(
                f"{_KEYS.MERGES} has {merge[:80]!r}; each must be two tokens that "
                f"join into a third, {_OTHERWISE}."
            )
        pairs.append((left, right))
    return pairs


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
