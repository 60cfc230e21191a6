"""Llama, and the models that are converted as one, such as Mistral and Mixtral."""

from functools import partial
from typing import Any

import torch

from platform_plugins.quantization.gguf import hyperparameters, layout
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.hyperparameters import Config
from platform_plugins.quantization.gguf.layout import Architecture, Entries


def _config(file: GgufFile) -> Config:
    if hyperparameters.has_experts(file.metadata):
        experts = hyperparameters.experts(file.metadata, "num_local_experts")
        return hyperparameters.dense(file, "mixtral") | experts
    return hyperparameters.dense(file, "llama") | {
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
    }


def _layer(file: GgufFile, config: Any, index: int) -> Entries:
    hidden, bias = config.hidden_size, getattr(config, "attention_bias", False)
    rotary = partial(_split_pairs, layout.head_size(config))
    yield from layout.norms(layout.TWO_NORMS, hidden)
    yield from layout.attention(config, bias, bias, rotary)
    if config.model_type == "mixtral":
        count, block = config.num_local_experts, "block_sparse_moe"
        yield from layout.router(f"{block}.gate", count, hidden)
        shape = (count, config.intermediate_size, hidden)
        yield from layout.gated(
            "_exps", block + ".experts.{}", shape, ("w1", "w3", "w2")
        )
    else:
        yield from layout.mlp(config, getattr(config, "mlp_bias", False))


def _split_pairs(head_size: int, rows: torch.Tensor) -> torch.Tensor:
    """llama.cpp's Llama rotates neighbouring rows, and Transformers' the two halves."""
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


LLAMA = Architecture(_config, _layer)
