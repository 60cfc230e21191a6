"""Phi-3, Phi-3.5 and Phi-4.

They are served by Mistral's class, which computes the same. Transformers' Phi-3,
which vLLM would use, picks LongRoPE's factors anew for each batch, under cached keys.
"""

from typing import Any

from gguf import Keys

from platform_plugins.quantization.gguf import hyperparameters, layout, rope
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.hyperparameters import Config
from platform_plugins.quantization.gguf.layout import Architecture, Entries


def _config(file: GgufFile) -> Config:
    config = hyperparameters.dense(
        file, "mistral", partial_rotary=True, read_rope=rope.longrope_parameters
    )
    if length := config["rope_parameters"].get("original_max_position_embeddings"):
        config["original_max_position_embeddings"] = length  # vLLM's default length
    window = file.metadata.integer(Keys.Attention.SLIDING_WINDOW, 0, low=0)
    is_sliding = 0 < window < config["max_position_embeddings"]
    return config | {"sliding_window": window if is_sliding else None}


def _layer(file: GgufFile, config: Any, index: int) -> Entries:
    yield from layout.norms(layout.TWO_NORMS, config.hidden_size)
    yield from layout.attention(config)
    for name, target in layout.mlp(config):
        yield name.replace("ffn_gate", "ffn_up"), target  # which holds the gate first


PHI3 = Architecture(_config, _layer, unloaded=lambda _: rope.LONGROPE_FACTORS.values())
