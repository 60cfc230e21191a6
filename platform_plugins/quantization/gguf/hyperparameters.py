"""The parts of a `config.json` that architectures have in common.

Where the file is silent, the value is the one that llama.cpp assumes.
"""

from collections.abc import Callable
from typing import Any

from gguf import Keys

from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.metadata import Metadata
from platform_plugins.quantization.gguf.pooling import pooling_mode
from platform_plugins.quantization.gguf.rope import fraction, rope_parameters

Config = dict[str, Any]

# vLLM's classes for these read `is_causal`.
_CAN_LOOK_AHEAD = ("llama", "mistral", "ministral3", "qwen3")


def outline(file: GgufFile, model_type: str) -> Config:
    """What holds even where the layers differ from each other."""
    metadata = file.metadata
    is_causal = metadata.flag(Keys.Attention.CAUSAL, True)
    if not (is_causal or (pooling_mode(metadata) and model_type in _CAN_LOOK_AHEAD)):
        wanted = "true, except in a Llama, Mistral or Qwen3 with a pooling_type"
        raise metadata.refusal(Keys.Attention.CAUSAL, wanted)
    hidden_size = metadata.integer(Keys.LLM.EMBEDDING_LENGTH)
    num_heads = metadata.integer(Keys.Attention.HEAD_COUNT, high=hidden_size)
    num_blocks = metadata.integer(Keys.LLM.BLOCK_COUNT, high=len(file.tensors))
    # Blocks for multi-token prediction are counted too, after the decoder's own.
    num_extra = metadata.integer(Keys.LLM.NEXTN_PREDICT_LAYERS, 0, 0, num_blocks - 1)
    return {
        "model_type": model_type,
        # The file does not say. Most of these models were trained in bfloat16, and
        # some overflow float16. vLLM falls back where the device has none.
        "dtype": "bfloat16",
        "vocab_size": _vocab_size(metadata),
        "hidden_size": hidden_size,
        "num_hidden_layers": num_blocks - num_extra,
        "num_attention_heads": num_heads,
        "max_position_embeddings": metadata.integer(Keys.LLM.CONTEXT_LENGTH),
        "rms_norm_eps": metadata.positive(Keys.Attention.LAYERNORM_RMS_EPS),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **({} if is_causal else {"is_causal": False}),
    }


def decoder(
    file: GgufFile,
    model_type: str,
    partial_rotary: bool = False,
    read_rope: Callable[[GgufFile, int], Config] = rope_parameters,
) -> Config:
    """A model whose attention layers all have the same heads."""
    metadata, config = file.metadata, outline(file, model_type)
    num_heads = config["num_attention_heads"]
    num_kv_heads = metadata.integer(Keys.Attention.HEAD_COUNT_KV, num_heads)
    if num_heads % num_kv_heads:
        raise metadata.refusal(
            Keys.Attention.HEAD_COUNT_KV, f"a divisor of {num_heads}"
        )
    usual = config["hidden_size"] // num_heads
    head_dim = even(metadata, Keys.Attention.KEY_LENGTH, usual)
    key = Keys.Rope.DIMENSION_COUNT
    if not partial_rotary:
        metadata.require(key, head_dim, "a whole head")
    rotary_dim = even(metadata, key, head_dim, high=head_dim)
    rope = read_rope(file, rotary_dim)
    if partial_rotary:
        share = {"partial_rotary_factor": fraction(rotary_dim, head_dim)}
        config, rope = config | share, rope | share
    return config | {
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_dim,
        "rope_parameters": rope,
    }


def dense(file: GgufFile, model_type: str, **options: Any) -> Config:
    width = file.metadata.integer(Keys.LLM.FEED_FORWARD_LENGTH)
    return decoder(file, model_type, **options) | {"intermediate_size": width}


def with_sections(metadata: Metadata, config: Config) -> Config:
    """Qwen's RoPE for images, in which time, height and width take turns."""
    rotary_dim = metadata.integer(Keys.Rope.DIMENSION_COUNT, config["head_dim"])
    sections = metadata.array(Keys.Rope.DIMENSION_SECTIONS, int, 4)[:3]
    if 2 * sum(sections) != rotary_dim or min(sections) < 0:
        raise metadata.refusal(
            Keys.Rope.DIMENSION_SECTIONS, f"three parts of {rotary_dim // 2}, then 0"
        )
    mrope = {"mrope_section": sections, "mrope_interleaved": True}
    return config | {"rope_parameters": config["rope_parameters"] | mrope}


def experts(
    metadata: Metadata, count_name: str, used_name: str = "num_experts_per_tok"
) -> Config:
    count = metadata.integer(Keys.LLM.EXPERT_COUNT)
    used = metadata.integer(Keys.LLM.EXPERT_USED_COUNT, high=count)
    return {count_name: count, used_name: used}


def has_experts(metadata: Metadata) -> bool:
    return metadata.integer(Keys.LLM.EXPERT_COUNT, 0, low=0) > 0


def layer_types(
    metadata: Metadata, config: Config, other: str, key: str, period: int | None
) -> list[str]:
    """`key` flags each layer of the `other` type, or is the full layers' period."""
    num_layers = config["num_hidden_layers"]
    if isinstance(metadata.get(key), list):
        flags = metadata.array(key, bool, metadata.integer(Keys.LLM.BLOCK_COUNT))
    else:
        period = metadata.integer(key, period)
        flags = [(layer + 1) % period != 0 for layer in range(num_layers)]
    return [other if flag else "full_attention" for flag in flags[:num_layers]]


def sliding_layer_types(
    metadata: Metadata, config: Config, period: int | None
) -> list[str]:
    key = Keys.Attention.SLIDING_WINDOW_PATTERN
    return layer_types(metadata, config, "sliding_attention", key, period)


def even(
    metadata: Metadata, key: str, default: int | None = None, **bounds: int
) -> int:
    value = metadata.integer(key, default, **bounds)
    if value % 2:
        raise metadata.refusal(key, "even")
    return value


def _vocab_size(metadata: Metadata) -> int:
    if Keys.Tokenizer.LIST in metadata:
        return len(metadata.array(Keys.Tokenizer.LIST, str))
    return metadata.integer(Keys.LLM.VOCAB_SIZE)
