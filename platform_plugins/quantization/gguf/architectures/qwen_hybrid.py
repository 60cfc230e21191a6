"""Qwen3.5 and Qwen3-Next, in which most layers have linear attention.

Qwen3-Next is served by Qwen3.5's class, which computes the same. Its own class wants
`attn_qkv` and `attn_gate` interleaved in one matrix, but they can differ in type.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from gguf import Keys

from platform_plugins.quantization.gguf import hyperparameters, layout
from platform_plugins.quantization.gguf.architectures import qwen
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.hyperparameters import Config
from platform_plugins.quantization.gguf.layout import Architecture, Entries, Target
from platform_plugins.quantization.gguf.metadata import Metadata

# In the config: whether the columns of `ssm_out` need `TiledHeadsFormat`.
TILED = "gguf_tiled_value_heads"


def _qwen3_5_config(file: GgufFile) -> Config:
    config = hyperparameters.dense(file, "qwen3_5_text", partial_rotary=True)
    return hyperparameters.with_sections(file.metadata, _hybrid(file.metadata, config))


def _qwen3_5_moe_config(file: GgufFile) -> Config:
    return hyperparameters.with_sections(file.metadata, _moe_config(file))


def _qwen3_next_config(file: GgufFile) -> Config:
    return _moe_config(file) | {TILED: False}


def _moe_config(file: GgufFile) -> Config:
    metadata = file.metadata
    config = hyperparameters.decoder(file, "qwen3_5_moe_text", partial_rotary=True)
    shared = metadata.integer(Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH)
    config |= qwen.experts_config(metadata)
    return _hybrid(metadata, config) | {"shared_expert_intermediate_size": shared}


def _hybrid(metadata: Metadata, config: Config) -> Config:
    key_heads = metadata.integer(Keys.SSM.GROUP_COUNT)
    value_heads = metadata.integer(Keys.SSM.TIME_STEP_RANK)
    if value_heads % key_heads:
        raise metadata.refusal(Keys.SSM.TIME_STEP_RANK, f"a multiple of {key_heads}")
    value_width = metadata.integer(Keys.SSM.INNER_SIZE)
    if value_width % value_heads:
        raise metadata.refusal(Keys.SSM.INNER_SIZE, f"a multiple of {value_heads}")
    key = "{arch}.attention.recurrent_layers"
    if key not in metadata:
        key = Keys.LLM.FULL_ATTENTION_INTERVAL
    types = hyperparameters.layer_types(metadata, config, "linear_attention", key, 4)
    return config | {
        "layer_types": types,
        "linear_conv_kernel_dim": metadata.integer(Keys.SSM.CONV_KERNEL),
        "linear_key_head_dim": metadata.integer(Keys.SSM.STATE_SIZE),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": value_width // value_heads,
        # llama.cpp keeps the recurrent state in float32. It sums the whole sequence.
        "mamba_ssm_dtype": "float32",
        TILED: True,
    }


def _layer(file: GgufFile, config: Any, index: int) -> Entries:
    hidden = config.hidden_size
    yield from layout.norms(layout.TWO_NORMS_RENAMED, hidden, offset=True)
    if config.layer_types[index] == "linear_attention":
        yield from _linear_attention(config)
    else:
        yield from layout.attention(config, gated=True)
        yield from layout.norms(layout.HEAD_NORMS, config.head_dim, offset=True)
    if "moe" not in config.model_type:
        yield from layout.mlp(config)
        return
    yield from qwen.experts(config)
    width = config.shared_expert_intermediate_size
    yield from layout.gated("_shexp", "mlp.shared_expert", (width, hidden))
    gate = Target("mlp.shared_expert_gate.weight", (1, hidden))
    yield "ffn_gate_inp_shexp.weight", gate


def _linear_attention(config: Any) -> Entries:
    hidden, heads = config.hidden_size, config.linear_num_value_heads
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = heads * config.linear_value_head_dim
    group = group_values = group_columns = None
    if getattr(config, TILED):
        grouping = partial(_group_heads, config.linear_num_key_heads, heads)
        group, group_values = partial(grouping, 0), partial(grouping, 2 * keys)
        group_columns = partial(_by_columns, group)
    mixed = 2 * keys + values
    for name, module, shape, reorder in (
        ("attn_qkv", "in_proj_qkv", (mixed, hidden), group_values),
        ("attn_gate", "in_proj_z", (values, hidden), group),
        ("ssm_beta", "in_proj_b", (heads, hidden), group),
        ("ssm_alpha", "in_proj_a", (heads, hidden), group),
    ):
        yield from layout.linear(name, f"linear_attn.{module}", shape, reorder=reorder)
    yield from {
        # While it is packed, `TiledHeadsFormat` restores the columns.
        "ssm_out.weight": Target(
            "linear_attn.out_proj.weight", (hidden, values), True, convert=group_columns
        ),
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


def _by_columns(reorder: layout.Change, matrix: torch.Tensor) -> torch.Tensor:
    return reorder(matrix.T).T.contiguous()


def _qwen3_next_layer(file: GgufFile, config: Any, index: int) -> Entries:
    """Its fused tensors hold all of one key head's rows, then all of the next one's."""
    groups, key_size = config.linear_num_key_heads, config.linear_key_head_dim
    repeats = config.linear_num_value_heads // groups
    value_size = repeats * config.linear_value_head_dim
    pair = ("ssm_ba.weight", [repeats, repeats])
    fused = {"ssm_beta.weight": pair, "ssm_alpha.weight": pair}
    if f"blk.{index}.ssm_in.weight" in file.tensors:  # from the first converters
        four = ("ssm_in.weight", [key_size, key_size, value_size, value_size])
        fused |= {"attn_qkv.weight": four, "attn_gate.weight": four}
    for name, target in _layer(file, config, index):
        if name in fused:
            source, sizes = fused[name]
            yield source, replace(target, unmix=partial(_unmix, sizes))
        else:
            yield name, target


def _unmix(sizes: list[int], rows: torch.Tensor) -> torch.Tensor:
    parts = rows.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)
    return torch.cat([part.flatten(0, 1) for part in parts])


QWEN3_5 = Architecture(_qwen3_5_config, _layer, offset_norm=True)
QWEN3_5_MOE = Architecture(_qwen3_5_moe_config, _layer, offset_norm=True)
QWEN3_NEXT = Architecture(_qwen3_next_config, _qwen3_next_layer, offset_norm=True)
