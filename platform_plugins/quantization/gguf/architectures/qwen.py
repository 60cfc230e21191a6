"""Qwen2 and Qwen3."""

from functools import partial
from typing import Any

from gguf import Keys

from platform_plugins.quantization.gguf import hyperparameters, layout
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.hyperparameters import Config
from platform_plugins.quantization.gguf.layout import Architecture, Entries
from platform_plugins.quantization.gguf.metadata import Metadata


def experts_config(metadata: Metadata) -> Config:
    return hyperparameters.experts(metadata, "num_experts") | {
        "moe_intermediate_size": metadata.integer(Keys.LLM.EXPERT_FEED_FORWARD_LENGTH),
        "norm_topk_prob": True,
    }


def experts(config: Any) -> Entries:
    count, hidden = config.num_experts, config.hidden_size
    yield from layout.router("mlp.gate", count, hidden)
    shape = (count, config.moe_intermediate_size, hidden)
    yield from layout.gated("_exps", "mlp.experts.{}", shape)


def _qwen2_layer(file: GgufFile, config: Any, index: int) -> Entries:
    yield from layout.norms(layout.TWO_NORMS, config.hidden_size)
    yield from layout.attention(config, bias=True)
    yield from layout.mlp(config)


def _qwen3_moe_config(file: GgufFile) -> Config:
    return hyperparameters.decoder(file, "qwen3_moe") | experts_config(file.metadata)


def _qwen3_layer(file: GgufFile, config: Any, index: int) -> Entries:
    yield from layout.norms(layout.TWO_NORMS, config.hidden_size)
    yield from layout.attention(config)
    yield from layout.norms(layout.HEAD_NORMS, layout.head_size(config))
    yield from (experts if "moe" in config.model_type else layout.mlp)(config)


QWEN2 = Architecture(partial(hyperparameters.dense, model_type="qwen2"), _qwen2_layer)
QWEN3 = Architecture(partial(hyperparameters.dense, model_type="qwen3"), _qwen3_layer)
QWEN3_MOE = Architecture(_qwen3_moe_config, _qwen3_layer)
