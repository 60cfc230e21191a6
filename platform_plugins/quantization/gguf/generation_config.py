"""The `generation_config.json` that a file's metadata describes."""

from typing import Any

from gguf import Keys, TokenType

from platform_plugins.quantization.gguf.metadata import Metadata

# The file has room for few stop tokens, so llama.cpp also knows these by their text.
_END_MARKERS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|endoftext|>"),
    *("<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<|ifm|im_end|>"),
    "<|observation|>",  # GLM-4 stops there for a tool's result
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
_STOP_KEYS = ("EOS_ID", "EOT_ID", "EOM_ID", "FIM_PAD_ID", "FIM_REP_ID", "FIM_SEP_ID")
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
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


def token_types(metadata: Metadata, tokens: list[str]) -> list[int]:
    """Some converters type an end marker as normal. llama.cpp overrules them too."""
    kinds = [int(TokenType.NORMAL)] * len(tokens)
    if Keys.Tokenizer.TOKEN_TYPE in metadata:
        kinds = metadata.array(Keys.Tokenizer.TOKEN_TYPE, int, len(tokens))
    pairs = zip(tokens, kinds, strict=True)
    return [
        TokenType.CONTROL if token in _END_MARKERS else kind for token, kind in pairs
    ]


def special_token_ids(metadata: Metadata, vocab_size: int) -> dict[str, Any]:
    keys = (getattr(Keys.Tokenizer, name) for name in _STOP_KEYS)
    stops = [token_id(metadata, key, vocab_size) for key in keys]
    if Keys.Tokenizer.LIST in metadata:
        tokens = metadata.array(Keys.Tokenizer.LIST, str)
        markers = _END_MARKERS | {"</s>"}  # in Qwen and Gemma, that one is plain HTML
        stops += [
            index
            for index, kind in enumerate(token_types(metadata, tokens))
            if kind == TokenType.CONTROL and tokens[index] in markers
        ]
        if {"<|return|>", "<|flush|>"} & set(tokens):
            # Beside those it ends a message, and not the turn.
            stops = [i for i in stops if i is not None and tokens[i] != "<|end|>"]
    return {
        "bos_token_id": token_id(metadata, Keys.Tokenizer.BOS_ID, vocab_size),
        "eos_token_id": [i for i in dict.fromkeys(stops) if i is not None] or None,
        "pad_token_id": token_id(metadata, Keys.Tokenizer.PAD_ID, vocab_size),
    }


def suppressed_tokens(metadata: Metadata) -> list[int] | None:
    """Those that llama.cpp never samples, such as Gemma 4's ends of an image."""
    if not metadata.get(_SUPPRESSED) or Keys.Tokenizer.LIST not in metadata:
        return None
    count = len(metadata.array(Keys.Tokenizer.LIST, str))
    return [token for token in metadata.array(_SUPPRESSED, int) if 0 <= token < count]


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
