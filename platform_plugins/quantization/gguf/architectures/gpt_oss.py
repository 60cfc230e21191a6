"""gpt-oss. vLLM's class fixes several settings, so a file must agree with them."""

import math
import re
from typing import Any

import torch
from gguf import Keys

from platform_plugins.quantization.gguf import hyperparameters, layout, rope
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.hyperparameters import Config
from platform_plugins.quantization.gguf.layout import (
    Architecture,
    Entries,
    Target,
    Weights,
)

_EPSILON = 1e-5
_OF_AN_EXPERT = re.compile(r"(.*\.experts)\.[0-9]+\.(gate|up|down)_proj\.(weight|bias)")
_FIXED = "which vLLM's gpt-oss always uses"


def _config(file: GgufFile) -> Config:
    metadata = file.metadata
    config = hyperparameters.decoder(file, "gpt_oss", read_rope=_rope)
    if not math.isclose(config["rms_norm_eps"], _EPSILON, rel_tol=1e-6):
        raise metadata.refusal(
            Keys.Attention.LAYERNORM_RMS_EPS, f"{_EPSILON}, {_FIXED}"
        )
    types = hyperparameters.sliding_layer_types(metadata, config, 2)
    if any((kind == "full_attention") != index % 2 for index, kind in enumerate(types)):
        raise metadata.refusal(Keys.Attention.SLIDING_WINDOW_PATTERN, f"2, {_FIXED}")
    return (
        config
        | hyperparameters.experts(metadata, "num_local_experts")
        | {
            "intermediate_size": metadata.integer(Keys.LLM.EXPERT_FEED_FORWARD_LENGTH),
            "layer_types": types,
            "sliding_window": metadata.integer(Keys.Attention.SLIDING_WINDOW),
            "tie_word_embeddings": False,
        }
    )


def _rope(file: GgufFile, rotary_dim: int) -> Config:
    metadata, declared = file.metadata, rope.rope_parameters(file, rotary_dim)
    if declared["rope_type"] != "yarn":
        raise metadata.refusal(Keys.Rope.SCALING_TYPE, f"yarn with a factor, {_FIXED}")
    if "attention_factor" in declared:
        wanted = "absent, since vLLM's gpt-oss derives it"
        raise metadata.refusal(Keys.Rope.SCALING_YARN_ATTN_FACTOR, wanted)
    metadata.require(
        Keys.Rope.FREQ_BASE_SWA, declared["rope_theta"], "as in the full layers"
    )
    # The model's own settings, which most files predate.
    truncate = metadata.flag(rope.YARN_TRUNCATE, False)
    return {"beta_fast": 32.0, "beta_slow": 1.0} | declared | {"truncate": truncate}


def _layer(file: GgufFile, config: Any, index: int) -> Entries:
    hidden, count = config.hidden_size, config.num_local_experts
    yield from layout.norms(layout.TWO_NORMS_RENAMED, hidden)
    yield from layout.attention(config, bias=True, out_bias=True)
    yield "attn_sinks.weight", Target("self_attn.sinks", (config.num_attention_heads,))
    yield from layout.router("mlp.router", count, hidden)
    yield "ffn_gate_inp.bias", Target("mlp.router.bias", (count,))
    shape = (count, config.intermediate_size, hidden)
    yield from layout.gated("_exps", "mlp.experts.{}", shape, bias=True)


def _stack_experts(file: GgufFile, weights: Weights) -> Weights:
    """A checkpoint has all experts' floats in one tensor, gate and up taking turns."""
    count = file.metadata.integer(Keys.LLM.EXPERT_COUNT)
    waiting: dict[str, dict[str, list[torch.Tensor]]] = {}
    for name, tensor in weights:
        if (found := _OF_AN_EXPERT.fullmatch(name)) is None:
            yield name, tensor
            continue
        parent, part, leaf = found.groups()
        parts = ["down"] if part == "down" else ["gate", "up"]
        whole = f"{parent}.{'_'.join(parts)}_proj{'_bias' if leaf == 'bias' else ''}"
        arrived = waiting.setdefault(whole, {each: [] for each in parts})
        arrived[part].append(tensor)
        if all(len(tensors) == count for tensors in arrived.values()):
            stacks = [torch.stack(tensors) for tensors in waiting.pop(whole).values()]
            yield whole, torch.stack(stacks, dim=2).flatten(1, 2).movedim(1, -1)


GPT_OSS = Architecture(_config, _layer, regroup=_stack_experts)
