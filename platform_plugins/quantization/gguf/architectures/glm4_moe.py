"""GLM-4.5 to GLM-4.7, and the text of GLM-4.5V."""

from typing import Any

from gguf import ExpertGatingFuncType, Keys

from platform_plugins.quantization.gguf import hyperparameters, layout
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.hyperparameters import Config
from platform_plugins.quantization.gguf.layout import Architecture, Entries, Target

_KEYS = Keys.LLM


def _config(file: GgufFile) -> Config:
    metadata = file.metadata
    config = hyperparameters.dense(file, "glm4_moe", partial_rotary=True)
    config |= hyperparameters.experts(metadata, "n_routed_experts")
    if metadata.get(_KEYS.EXPERT_GATING_FUNC):  # as in llama.cpp, 0 is the default
        sigmoid = int(ExpertGatingFuncType.SIGMOID)
        metadata.require(_KEYS.EXPERT_GATING_FUNC, sigmoid, "which is a sigmoid")
    groups = metadata.integer(_KEYS.EXPERT_GROUP_COUNT, 1, low=0) or 1
    if config["n_routed_experts"] % groups:
        raise metadata.refusal(_KEYS.EXPERT_GROUP_COUNT, "a divisor of the experts")
    used = metadata.integer(_KEYS.EXPERT_GROUP_USED_COUNT, 1, low=0, high=groups)
    scale = _KEYS.EXPERT_WEIGHTS_SCALE
    biases = {"blk.0.attn_q.bias", "blk.0.attn_qkv.bias"}
    return config | {
        "attention_bias": not biases.isdisjoint(file.tensors),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in file.tensors,
        "first_k_dense_replace": metadata.integer(
            _KEYS.LEADING_DENSE_BLOCK_COUNT, 0, low=0
        ),
        "moe_intermediate_size": metadata.integer(_KEYS.EXPERT_FEED_FORWARD_LENGTH),
        "n_shared_experts": metadata.integer(_KEYS.EXPERT_SHARED_COUNT),
        "n_group": groups,
        "topk_group": used or 1,
        "norm_topk_prob": metadata.flag(_KEYS.EXPERT_WEIGHTS_NORM, False),
        "routed_scaling_factor": metadata.positive(scale)
        if metadata.get(scale)
        else 1.0,
        "num_nextn_predict_layers": 0,
    }


def _layer(file: GgufFile, config: Any, index: int) -> Entries:
    hidden, count = config.hidden_size, config.n_routed_experts
    yield from layout.norms(layout.TWO_NORMS_RENAMED, hidden)
    yield from layout.attention(config, bias=config.attention_bias)
    if config.use_qk_norm:
        yield from layout.norms(layout.HEAD_NORMS, config.head_dim)
    if index < config.first_k_dense_replace:
        yield from layout.mlp(config)
        return
    yield from {
        "ffn_gate_inp.weight": Target(
            "mlp.gate.weight", (count, hidden), stays_wide=True
        ),
        "exp_probs_b.bias": Target(
            "mlp.gate.e_score_correction_bias", (count,), stays_wide=True
        ),
    }.items()
    width = config.moe_intermediate_size
    yield from layout.gated("_exps", "mlp.experts.{}", (count, width, hidden))
    shared = (width * config.n_shared_experts, hidden)
    yield from layout.gated("_shexp", "mlp.shared_experts", shared)


GLM4_MOE = Architecture(_config, _layer)
