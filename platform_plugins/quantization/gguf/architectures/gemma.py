"""Gemma 1, 2 and 3."""

from functools import partial
from typing import Any

from gguf import Keys

from platform_plugins.quantization.gguf import hyperparameters, layout
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.hyperparameters import Config
from platform_plugins.quantization.gguf.layout import Architecture, Entries
from platform_plugins.quantization.gguf.metadata import Metadata

FOUR_NORMS = layout.TWO_NORMS_RENAMED | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def final_cap(metadata: Metadata) -> Config:
    key = Keys.LLM.FINAL_LOGIT_SOFTCAPPING
    return (
        {"final_logit_softcapping": metadata.positive(key)} if metadata.get(key) else {}
    )


def local_rope(metadata: Metadata) -> Config:
    theta = metadata.positive(Keys.Rope.FREQ_BASE_SWA, 10_000.0)
    return {"rope_type": "default", "rope_theta": theta}


def _gemma_config(file: GgufFile) -> Config:
    return hyperparameters.dense(file, "gemma") | {"hidden_act": "gelu_pytorch_tanh"}


def _gemma2_config(file: GgufFile) -> Config:
    metadata, config = file.metadata, hyperparameters.dense(file, "gemma2")
    attention_cap = metadata.positive(Keys.LLM.ATTN_LOGIT_SOFTCAPPING, 50.0)
    logit_cap = metadata.positive(Keys.LLM.FINAL_LOGIT_SOFTCAPPING, 30.0)
    return config | {
        "layer_types": hyperparameters.sliding_layer_types(metadata, config, 2),
        "sliding_window": metadata.integer(Keys.Attention.SLIDING_WINDOW, 4096),
        "query_pre_attn_scalar": _query_scalar(config, layers_in_27b=46),
        "attn_logit_softcapping": attention_cap,
        "final_logit_softcapping": logit_cap,
        "tie_word_embeddings": True,  # vLLM's Gemma 2 has no head of its own
    }


def _gemma3_config(file: GgufFile) -> Config:
    metadata, config = file.metadata, hyperparameters.dense(file, "gemma3_text")
    config |= {
        "layer_types": ["full_attention"] * config["num_hidden_layers"],
        "query_pre_attn_scalar": _query_scalar(config, layers_in_27b=62),
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local_rope(metadata),
        },
    }
    if window := metadata.integer(Keys.Attention.SLIDING_WINDOW, 0, low=0):
        types = hyperparameters.sliding_layer_types(metadata, config, 6)
        config |= {"sliding_window": window, "layer_types": types}
    return config | final_cap(metadata)


def _query_scalar(config: Config, layers_in_27b: int) -> int:
    """The file omits it, and llama.cpp knows the one exception by its depth."""
    if config["num_hidden_layers"] == layers_in_27b:
        return config["hidden_size"] // config["num_attention_heads"]
    return config["head_dim"]


def _layer(norms: dict[str, str], file: GgufFile, config: Any, index: int) -> Entries:
    yield from layout.norms(norms, config.hidden_size, offset=True)
    yield from layout.attention(config)
    yield from layout.mlp(config)


def _gemma3_layer(file: GgufFile, config: Any, index: int) -> Entries:
    yield from _layer(FOUR_NORMS, file, config, index)
    yield from layout.norms(layout.HEAD_NORMS, config.head_dim, offset=True)


GEMMA = Architecture(_gemma_config, partial(_layer, layout.TWO_NORMS), offset_norm=True)
GEMMA2 = Architecture(_gemma2_config, partial(_layer, FOUR_NORMS), offset_norm=True)
GEMMA3 = Architecture(_gemma3_config, _gemma3_layer, offset_norm=True)
