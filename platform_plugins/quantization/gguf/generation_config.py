"""The `generation_config.json` that a file's metadata describes."""

from typing import Any

from gguf import Keys, TokenType

from platform_plugins.quantization.gguf.metadata import Metadata

# The file has room for few stop tokens, so llama.cpp also knows these by their text.
_END_MARKERS = frozenset(
    {
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|endoftext|>",
        "<|end|>",
        "<end_of_turn>",
        "<eos>",
    }
)
_SAMPLING = {
    "temperature": Keys.General.SAMPLING_TEMP,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "min_p": Keys.General.SAMPLING_MIN_P,
    "repetition_penalty": Keys.General.SAMPLING_PENALTY_REPEAT,
}


def token_id(metadata: Metadata, key: str, vocab_size: int) -> int | None:
    # Some converters write "none" as -1, signed or not.
    if metadata.get(key) in (None, -1, 0xFFFFFFFF):
        return None
    return metadata.integer(key, low=0, high=vocab_size - 1)


def special_token_ids(metadata: Metadata, vocab_size: int) -> dict[str, Any]:
    keys = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
    stops = [token_id(metadata, key, vocab_size) for key in keys]
    if Keys.Tokenizer.TOKEN_TYPE in metadata:
        tokens = metadata.array(Keys.Tokenizer.LIST, str)
        kinds = metadata.array(Keys.Tokenizer.TOKEN_TYPE, int, len(tokens))
        stops += [
            index
            for index, token in enumerate(tokens)
            if token in _END_MARKERS and kinds[index] != TokenType.NORMAL
        ]
    return {
        "bos_token_id": token_id(metadata, Keys.Tokenizer.BOS_ID, vocab_size),
        "eos_token_id": [i for i in dict.fromkeys(stops) if i is not None] or None,
        "pad_token_id": token_id(metadata, Keys.Tokenizer.PAD_ID, vocab_size),
    }


def sampling_defaults(metadata: Metadata) -> dict[str, Any]:
    settings: dict[str, Any] = {
        # Rounded, since float32 holds 0.6 as 0.60000002.
        name: 0.0 if metadata.get(key) == 0 else round(metadata.positive(key), 6)
        for name, key in _SAMPLING.items()
        if key in metadata
    }
    if Keys.General.SAMPLING_TOP_K in metadata:
        settings["top_k"] = metadata.integer(Keys.General.SAMPLING_TOP_K, low=-1)
    # Transformers warns of sampling settings without this.
    return settings | {"do_sample": True} if settings else {}
