"""The `config.json` that a file's metadata describes.

Where the file is silent, the value is the one that llama.cpp assumes.
"""

from collections.abc import Callable
from typing import Any

from gguf import Keys
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.metadata import Metadata
from platform_plugins.quantization.gguf.rope import rope_parameters

Config = dict[str, Any]


def is_readable(architecture: str) -> bool:
    return architecture in _ARCHITECTURES


def model_config(file: GgufFile) -> Config:
    metadata = file.metadata
    if not is_readable(metadata.architecture):
        raise metadata.refusal(
            Keys.General.ARCHITECTURE, f"one of {', '.join(_ARCHITECTURES)}"
        )
    config = _decoder(file)
    config |= _ARCHITECTURES[metadata.architecture](file, config)
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]
    return config | {"architectures": [model_class]}


def _decoder(file: GgufFile) -> Config:
    metadata = file.metadata
    if not metadata.flag(Keys.Attention.CAUSAL, True):
        raise metadata.refusal(Keys.Attention.CAUSAL, "true, as in a text generator")
    hidden_size = metadata.integer(Keys.LLM.EMBEDDING_LENGTH)
    num_heads = metadata.integer(Keys.Attention.HEAD_COUNT, high=hidden_size)
    num_kv_heads = metadata.integer(Keys.Attention.HEAD_COUNT_KV, num_heads)
    if num_heads % num_kv_heads:
        raise metadata.refusal(
            Keys.Attention.HEAD_COUNT_KV, f"a divisor of {num_heads}"
        )
    head_dim = metadata.integer(Keys.Attention.KEY_LENGTH, hidden_size // num_heads)
    if head_dim % 2:
        raise metadata.refusal(Keys.Attention.KEY_LENGTH, "even")
    rotary_dim = metadata.integer(Keys.Rope.DIMENSION_COUNT, head_dim, high=head_dim)
    if rotary_dim != head_dim and not metadata.architecture.startswith("qwen35"):
        raise metadata.refusal(Keys.Rope.DIMENSION_COUNT, f"{head_dim}, a whole head")
    num_blocks = metadata.integer(Keys.LLM.BLOCK_COUNT, high=len(file.tensors))
    # Blocks for multi-token prediction are counted too, after the decoder's own.
    num_extra = metadata.integer(Keys.LLM.NEXTN_PREDICT_LAYERS, 0, 0, num_blocks - 1)
    return {
        # The file does not say. Most of these models were trained in bfloat16, and
        # some overflow float16. vLLM falls back where the device has none.
        "dtype": "bfloat16",
        "vocab_size": _vocab_size(metadata),
        "hidden_size": hidden_size,
        "num_hidden_layers": num_blocks - num_extra,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": metadata.integer(Keys.LLM.CONTEXT_LENGTH),
        "rms_norm_eps": metadata.positive(Keys.Attention.LAYERNORM_RMS_EPS),
        "rope_parameters": rope_parameters(file, rotary_dim),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }


def _vocab_size(metadata: Metadata) -> int:
    if Keys.Tokenizer.LIST in metadata:
        return len(metadata.array(Keys.Tokenizer.LIST, str))
    return metadata.integer(Keys.LLM.VOCAB_SIZE)


def _dense(metadata: Metadata, model_type: str) -> Config:
    width = metadata.integer(Keys.LLM.FEED_FORWARD_LENGTH)
    return {"model_type": model_type, "intermediate_size": width}


def _experts(metadata: Metadata, count_name: str) -> Config:
    count = metadata.integer(Keys.LLM.EXPERT_COUNT)
    used = metadata.integer(Keys.LLM.EXPERT_USED_COUNT, high=count)
    return {count_name: count, "num_experts_per_tok": used}


def _llama(file: GgufFile, config: Config) -> Config:
    metadata = file.metadata
    if metadata.integer(Keys.LLM.EXPERT_COUNT, 0, low=0):
        return _dense(metadata, "mixtral") | _experts(metadata, "num_local_experts")
    return _dense(metadata, "llama") | {
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
    }


def _qwen3_moe(file: GgufFile, config: Config) -> Config:
    metadata = file.metadata
    return _experts(metadata, "num_experts") | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": metadata.integer(Keys.LLM.EXPERT_FEED_FORWARD_LENGTH),
        "norm_topk_prob": True,
    }


def _qwen3_5(file: GgufFile, config: Config) -> Config:
    return _dense(file.metadata, "qwen3_5_text") | _hybrid(file.metadata, config)


def _qwen3_5_moe(file: GgufFile, config: Config) -> Config:
    shared = file.metadata.integer(Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH)
    return (
        _qwen3_moe(file, config)
        | _hybrid(file.metadata, config)
        | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared}
    )


def _hybrid(metadata: Metadata, config: Config) -> Config:
    key_heads = metadata.integer(Keys.SSM.GROUP_COUNT)
    value_heads = metadata.integer(Keys.SSM.TIME_STEP_RANK)
    if value_heads % key_heads:
        raise metadata.refusal(Keys.SSM.TIME_STEP_RANK, f"a multiple of {key_heads}")
    value_width = metadata.integer(Keys.SSM.INNER_SIZE)
    if value_width % value_heads:
        raise metadata.refusal(Keys.SSM.INNER_SIZE, f"a multiple of {value_heads}")
    head_dim = config["head_dim"]
    rotary_dim = metadata.integer(Keys.Rope.DIMENSION_COUNT, head_dim)
    sections = metadata.array(Keys.Rope.DIMENSION_SECTIONS, int, 4)[:3]
    if 2 * sum(sections) != rotary_dim or min(sections) < 0:
        raise metadata.refusal(
            Keys.Rope.DIMENSION_SECTIONS, f"three parts of {rotary_dim // 2}, then 0"
        )
    key = "{arch}.attention.recurrent_layers"
    if key not in metadata:
        key = Keys.LLM.FULL_ATTENTION_INTERVAL
    return {
        "layer_types": _layer_types(metadata, config, "linear_attention", key, 4),
        "linear_conv_kernel_dim": metadata.integer(Keys.SSM.CONV_KERNEL),
        "linear_key_head_dim": metadata.integer(Keys.SSM.STATE_SIZE),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": value_width // value_heads,
        # llama.cpp keeps the recurrent state in float32. It sums the whole sequence.
        "mamba_ssm_dtype": "float32",
        "partial_rotary_factor": rotary_dim / head_dim,
        "rope_parameters": config["rope_parameters"]
        | {
            "mrope_section": sections,
            "mrope_interleaved": True,
            "partial_rotary_factor": rotary_dim / head_dim,
        },
    }


def _gemma(file: GgufFile, config: Config) -> Config:
    return _dense(file.metadata, "gemma") | {"hidden_act": "gelu_pytorch_tanh"}


def _gemma2(file: GgufFile, config: Config) -> Config:
    metadata = file.metadata
    pattern = Keys.Attention.SLIDING_WINDOW_PATTERN
    attention_cap = metadata.positive(Keys.LLM.ATTN_LOGIT_SOFTCAPPING, 50.0)
    final_cap = metadata.positive(Keys.LLM.FINAL_LOGIT_SOFTCAPPING, 30.0)
    return _dense(metadata, "gemma2") | {
        "layer_types": _layer_types(metadata, config, "sliding_attention", pattern, 2),
        "sliding_window": metadata.integer(Keys.Attention.SLIDING_WINDOW, 4096),
        "query_pre_attn_scalar": _gemma_query_scalar(config, layers_in_27b=46),
        "attn_logit_softcapping": attention_cap,
        "final_logit_softcapping": final_cap,
        "tie_word_embeddings": True,  # vLLM's Gemma 2 has no head of its own
    }


def _gemma3(file: GgufFile, config: Config) -> Config:
    metadata = file.metadata
    local_theta = metadata.positive(Keys.Rope.FREQ_BASE_SWA, 10_000.0)
    settings = _dense(metadata, "gemma3_text") | {
        "layer_types": ["full_attention"] * config["num_hidden_layers"],
        "query_pre_attn_scalar": _gemma_query_scalar(config, layers_in_27b=62),
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": local_theta},
        },
    }
    if window := metadata.integer(Keys.Attention.SLIDING_WINDOW, 0, low=0):
        pattern = Keys.Attention.SLIDING_WINDOW_PATTERN
        types = _layer_types(metadata, config, "sliding_attention", pattern, 6)
        settings |= {"sliding_window": window, "layer_types": types}
    if metadata.get(cap := Keys.LLM.FINAL_LOGIT_SOFTCAPPING):
        settings["final_logit_softcapping"] = metadata.positive(cap)
    return settings


def _gemma_query_scalar(config: Config, layers_in_27b: int) -> int:
    """The file omits it, and llama.cpp knows the one exception by its depth."""
    if config["num_hidden_layers"] == layers_in_27b:
        return config["hidden_size"] // config["num_attention_heads"]
    return config["head_dim"]


def _layer_types(
    metadata: Metadata, config: Config, other: str, key: str, default_period: int
) -> list[str]:
    """`key` flags each layer of the `other` type, or is the full layers' period."""
    num_layers = config["num_hidden_layers"]
    if isinstance(metadata.get(key), list):
        flags = metadata.array(key, bool, metadata.integer(Keys.LLM.BLOCK_COUNT))
    else:
        period = metadata.integer(key, default_period)
        flags = [(layer + 1) % period != 0 for layer in range(num_layers)]
    return [other if flag else "full_attention" for flag in flags[:num_layers]]


_ARCHITECTURES: dict[str, Callable[[GgufFile, Config], Config]] = {
    "llama": _llama,
    "qwen2": lambda file, _: _dense(file.metadata, "qwen2"),
    "qwen3": lambda file, _: _dense(file.metadata, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
}
