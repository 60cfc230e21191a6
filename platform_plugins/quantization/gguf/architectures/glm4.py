"""GLM-4-0414 and GLM-Z1."""

from typing import Any

from gguf import Keys

from platform_plugins.quantization.gguf import hyperparameters, layout
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.hyperparameters import Config
from platform_plugins.quantization.gguf.layout import Architecture, Entries

_NORMS = layout.TWO_NORMS | {
    "post_attention_norm": "post_self_attn_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
}


def _config(file: GgufFile) -> Config:
    if Keys.Rope.DIMENSION_SECTIONS in file.metadata:
        wanted = "absent: GLM-4's vision models order their heads differently"
        raise file.metadata.refusal(Keys.Rope.DIMENSION_SECTIONS, wanted)
    biases = {"blk.0.attn_q.bias", "blk.0.attn_qkv.bias"}
    config = hyperparameters.dense(file, "glm4", partial_rotary=True)
    return config | {"attention_bias": not biases.isdisjoint(file.tensors)}


def _layer(file: GgufFile, config: Any, index: int) -> Entries:
    hidden, width = config.hidden_size, config.intermediate_size
    yield from layout.norms(_NORMS, hidden)
    yield from layout.attention(config, bias=config.attention_bias)
    yield from layout.linear("ffn_up", "mlp.gate_up_proj", (2 * width, hidden))
    yield from layout.linear("ffn_down", "mlp.down_proj", (hidden, width))


GLM4 = Architecture(_config, _layer)
