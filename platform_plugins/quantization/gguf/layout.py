"""The tensors that a model needs: their names in the file, and how to restore them.

`config` is anything with the attributes of the model's Transformers config.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

Change = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Target:
    name: str
    """In a Transformers checkpoint. In stacked experts, "{}" is the expert's index."""
    shape: tuple[int, ...]
    """In the file."""
    packed: bool = False
    """Whether it stays quantized. Otherwise it becomes floating-point values."""
    reorder: Change | None = None
    """Moves whole rows, so it works on packed bytes too."""
    convert: Change | None = None
    """Applies to values."""
    stays_wide: bool = False
    """Whether the model holds it in float32, whatever its own dtype."""


Entries = Iterator[tuple[str, Target]]


def expected_tensors(config: Any) -> dict[str, Target]:
    table = (config.vocab_size, config.hidden_size)
    tensors = {
        "token_embd.weight": Target("model.embed_tokens.weight", table, packed=True),
        "output_norm.weight": _norm(config, "model.norm", config.hidden_size),
    }
    if not config.tie_word_embeddings:
        tensors["output.weight"] = Target("lm_head.weight", table, packed=True)
    for layer in range(config.num_hidden_layers):
        for name, target in _layer(config, layer):
            full_name = f"model.layers.{layer}.{target.name}"
            tensors[f"blk.{layer}.{name}"] = replace(target, name=full_name)
    return tensors


def _layer(config: Any, layer: int) -> Entries:
    is_hybrid = config.model_type.startswith("qwen3_5")
    norms = {"attn_norm": "input_layernorm"}
    if config.model_type in ("gemma2", "gemma3_text"):
        norms["post_attention_norm"] = "post_attention_layernorm"
        norms["ffn_norm"] = "pre_feedforward_layernorm"
        norms["post_ffw_norm"] = "post_feedforward_layernorm"
    elif is_hybrid:
        norms["post_attention_norm"] = "post_attention_layernorm"
    else:
        norms["ffn_norm"] = "post_attention_layernorm"
    for name, module in norms.items():
        yield f"{name}.weight", _norm(config, module, config.hidden_size)
    if is_hybrid and config.layer_types[layer] == "linear_attention":
        yield from _linear_attention(config)
    else:
        yield from _attention(config)
    yield from _feed_forward(config)


def _norm(config: Any, module: str, size: int) -> Target:
    # These multiply by 1 + weight, and llama.cpp stores the sum.
    is_offset = config.model_type.startswith(("gemma", "qwen3_5"))
    convert = partial(torch.sub, other=1) if is_offset else None
    return Target(f"{module}.weight", (size,), convert=convert)


def _linear(
    name: str,
    module: str,
    shape: tuple[int, ...],
    bias: bool = False,
    reorder: Change | None = None,
) -> Entries:
    yield f"{name}.weight", Target(f"{module}.weight", shape, True, reorder)
    if bias:
        yield f"{name}.bias", Target(f"{module}.bias", shape[:1], False, reorder)


def _attention(config: Any) -> Entries:
    family, hidden = config.model_type, config.hidden_size
    size = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    width, kv = config.num_attention_heads * size, config.num_key_value_heads * size
    # Qwen3.5 puts an output gate beside each query head.
    query = 2 * width if family.startswith("qwen3_5") else width
    out_bias = getattr(config, "attention_bias", False)
    bias = out_bias or family == "qwen2"
    rotary = partial(_split_pairs, size) if family in ("llama", "mixtral") else None
    yield from _linear("attn_q", "self_attn.q_proj", (query, hidden), bias, rotary)
    yield from _linear("attn_k", "self_attn.k_proj", (kv, hidden), bias, rotary)
    yield from _linear("attn_v", "self_attn.v_proj", (kv, hidden), bias)
    yield from _linear("attn_output", "self_attn.o_proj", (hidden, width), out_bias)
    if family.startswith(("qwen3", "gemma3")):
        yield "attn_q_norm.weight", _norm(config, "self_attn.q_norm", size)
        yield "attn_k_norm.weight", _norm(config, "self_attn.k_norm", size)


def _split_pairs(head_size: int, rows: torch.Tensor) -> torch.Tensor:
    """llama.cpp's Llama rotates neighbouring rows, and Transformers' the two halves."""
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


def _linear_attention(config: Any) -> Entries:
    """The columns of `ssm_out` are restored by `TiledHeadsFormat`."""
    hidden, heads = config.hidden_size, config.linear_num_value_heads
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = heads * config.linear_value_head_dim
    group = partial(_group_heads, config.linear_num_key_heads, heads, 0)
    group_values = partial(_group_heads, config.linear_num_key_heads, heads, 2 * keys)
    mixed = 2 * keys + values
    for name, module, shape, reorder in (
        ("attn_qkv", "in_proj_qkv", (mixed, hidden), group_values),
        ("attn_gate", "in_proj_z", (values, hidden), group),
        ("ssm_beta", "in_proj_b", (heads, hidden), group),
        ("ssm_alpha", "in_proj_a", (heads, hidden), group),
        ("ssm_out", "out_proj", (hidden, values), None),
    ):
        yield from _linear(name, f"linear_attn.{module}", shape, reorder=reorder)
    yield from {
        "ssm_conv1d.weight": Target(
            "linear_attn.conv1d.weight",
            (mixed, config.linear_conv_kernel_dim),
            reorder=group_values,
            convert=partial(torch.unsqueeze, dim=1),
        ),
        "ssm_a": Target(
            "linear_attn.A_log",
            (heads,),
            reorder=group,
            convert=lambda a: (-a).log(),
            stays_wide=True,
        ),
        "ssm_dt.bias": Target("linear_attn.dt_bias", (heads,), reorder=group),
        "ssm_norm.weight": Target(
            "linear_attn.norm.weight", (config.linear_value_head_dim,)
        ),
    }.items()


def _group_heads(
    key_heads: int, value_heads: int, start: int, rows: torch.Tensor
) -> torch.Tensor:
    """From row `start`, llama.cpp deals value heads out to the key heads in turn.

    Transformers keeps those of one key head together.
    """
    tiled = rows[start:].unflatten(0, (value_heads // key_heads, key_heads, -1))
    return torch.cat([rows[:start], tiled.transpose(0, 1).flatten(0, 2)])


def _feed_forward(config: Any) -> Entries:
    family, hidden = config.model_type, config.hidden_size
    if family == "mixtral":
        count, block = config.num_local_experts, "block_sparse_moe"
        yield "ffn_gate_inp.weight", Target(f"{block}.gate.weight", (count, hidden))
        shape = (count, config.intermediate_size, hidden)
        yield from _gated("_exps", block + ".experts.{}", shape, ("w1", "w3", "w2"))
    elif "moe" in family:
        count = config.num_experts
        yield "ffn_gate_inp.weight", Target("mlp.gate.weight", (count, hidden))
        shape = (count, config.moe_intermediate_size, hidden)
        yield from _gated("_exps", "mlp.experts.{}", shape)
    else:
        bias = getattr(config, "mlp_bias", False)
        yield from _gated("", "mlp", (config.intermediate_size, hidden), bias=bias)
    if family == "qwen3_5_moe_text":
        width = config.shared_expert_intermediate_size
        yield from _gated("_shexp", "mlp.shared_expert", (width, hidden))
        as_row = partial(torch.unsqueeze, dim=0)
        gate = Target("mlp.shared_expert_gate.weight", (hidden,), convert=as_row)
        yield "ffn_gate_inp_shexp.weight", gate


def _gated(
    suffix: str,
    parent: str,
    shape: tuple[int, ...],
    modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    bias: bool = False,
) -> Entries:
    gate, up, down = (f"{parent}.{module}" for module in modules)
    transposed = (*shape[:-2], shape[-1], shape[-2])
    yield from _linear(f"ffn_gate{suffix}", gate, shape, bias)
    yield from _linear(f"ffn_up{suffix}", up, shape, bias)
    yield from _linear(f"ffn_down{suffix}", down, transposed, bias)
