"""Gemma 4's text model. Its layers differ in their heads, widths and caches."""

from types import SimpleNamespace
from typing import Any

from gguf import Keys

from platform_plugins.quantization.gguf import hyperparameters, layout, rope
from platform_plugins.quantization.gguf.architectures import gemma
from platform_plugins.quantization.gguf.file import GgufFile
from platform_plugins.quantization.gguf.hyperparameters import Config
from platform_plugins.quantization.gguf.layout import Architecture, Entries, Target
from platform_plugins.quantization.gguf.metadata import Metadata

_FULL, _SLIDING = "full_attention", "sliding_attention"
_HEAD_KEYS = {
    _FULL: (Keys.Attention.KEY_LENGTH, Keys.Rope.DIMENSION_COUNT),
    _SLIDING: (Keys.Attention.KEY_LENGTH_SWA, Keys.Rope.DIMENSION_COUNT_SWA),
}
_CACHE_WRITERS = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
_EXPERT_NORMS = {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


def _config(file: GgufFile) -> Config:
    metadata, config = file.metadata, hyperparameters.outline(file, "gemma4_text")
    types = hyperparameters.sliding_layer_types(metadata, config, None)
    if types[-1] != _FULL or _SLIDING not in types:
        wanted = "true for some layers, and false for the last"
        raise metadata.refusal(Keys.Attention.SLIDING_WINDOW_PATTERN, wanted)
    first_full = types.index(_FULL)
    most_shared = len(types) - 1 - max(first_full, types.index(_SLIDING))
    # A layer that shares reads the cache of an earlier one of its own type.
    shared = metadata.integer(Keys.Attention.SHARED_KV_LAYERS, 0, 0, most_shared)
    heads = {kind: _heads(metadata, types, kind) for kind in (_SLIDING, _FULL)}
    values = {f"blk.{first_full}.{name}.weight" for name in ("attn_v", "attn_qkv")}
    per_layer = metadata.integer(Keys.LLM.EMBD_LENGTH_PER_LAYER_INP, 0, low=0)
    config |= heads[_SLIDING] | {
        "layer_types": types,
        "per_layer_config": {
            str(index): heads[_FULL]
            for index, kind in enumerate(types)
            if kind == _FULL
        },
        "sliding_window": metadata.integer(Keys.Attention.SLIDING_WINDOW),
        "rope_parameters": {
            _FULL: rope.proportional_parameters(file, heads[_FULL]["head_dim"]),
            _SLIDING: gemma.local_rope(metadata),
        },
        "num_kv_shared_layers": shared,
        "attention_k_eq_v": values.isdisjoint(file.tensors),
        "hidden_size_per_layer_input": per_layer,
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": hyperparameters.has_experts(metadata),
    }
    if config["enable_moe_block"]:
        config |= hyperparameters.experts(metadata, "num_experts", "top_k_experts")
        width = metadata.integer(Keys.LLM.EXPERT_FEED_FORWARD_LENGTH)
        config["moe_intermediate_size"] = width
    return config | _widths(metadata, len(types), shared) | gemma.final_cap(metadata)


def _heads(metadata: Metadata, types: list[str], kind: str) -> Config:
    size_key, rotary_key = _HEAD_KEYS[kind]
    size = hyperparameters.even(metadata, size_key)
    metadata.require(rotary_key, size, "a whole head")
    key = Keys.Attention.HEAD_COUNT_KV
    num_heads = metadata.integer(Keys.Attention.HEAD_COUNT)
    counts = zip(metadata.per_layer(key, len(types)), types, strict=True)
    count, *others = {count for count, each in counts if each == kind}
    if others or num_heads % count:
        raise metadata.refusal(key, f"one divisor of {num_heads} in all {kind} layers")
    return {"head_dim": size, "num_key_value_heads": count}


def _widths(metadata: Metadata, num_layers: int, shared: int) -> Config:
    widths = metadata.per_layer(Keys.LLM.FEED_FORWARD_LENGTH, num_layers)
    width, factor = widths[0], 1 if widths[-1] == widths[0] else 2
    if widths != [width] * (num_layers - shared) + [factor * width] * shared:
        wanted = f"{width}, or twice that in all {shared} layers that share a cache"
        raise metadata.refusal(Keys.LLM.FEED_FORWARD_LENGTH, wanted)
    return {"intermediate_size": width, "use_double_wide_mlp": factor == 2}


def _sharing_layers(config: Any) -> range:
    end = config.num_hidden_layers
    return range(end - config.num_kv_shared_layers, end)


def _layer(file: GgufFile, config: Any, index: int) -> Entries:
    hidden = config.hidden_size
    is_wide = config.use_double_wide_mlp and index in _sharing_layers(config)
    width = config.intermediate_size * (2 if is_wide else 1)
    yield from layout.norms(gemma.FOUR_NORMS, hidden)
    yield from _attention(file, config, index)
    yield from layout.gated("", "mlp", (width, hidden))
    yield "layer_output_scale.weight", Target("layer_scalar", (1,))
    if size := config.hidden_size_per_layer_input:
        yield from layout.linear("inp_gate", "per_layer_input_gate", (size, hidden))
        yield from layout.linear("proj", "per_layer_projection", (hidden, size))
        yield from layout.norms({"post_norm": "post_per_layer_input_norm"}, hidden)
    if config.enable_moe_block:
        count = config.num_experts
        yield from layout.norms(_EXPERT_NORMS, hidden)
        yield from layout.router("router.proj", count, hidden)
        yield "ffn_gate_inp.scale", Target("router.scale", (hidden,))
        yield "ffn_down_exps.scale", Target("router.per_expert_scale", (count,))
        shape = (count, config.moe_intermediate_size, hidden)
        yield from layout.gated("_exps", "experts.{}", shape)


def _attention(file: GgufFile, config: Any, index: int) -> Entries:
    kind = config.layer_types[index]
    heads = SimpleNamespace(
        hidden_size=config.hidden_size,
        num_attention_heads=config.num_attention_heads,
        **_heads(file.metadata, config.layer_types, kind),
    )
    absent: tuple[str, ...] = ()
    if index in _sharing_layers(config):
        absent = _CACHE_WRITERS
    elif kind == _FULL and config.attention_k_eq_v:
        absent = ("attn_v.weight",)
    head_norms = layout.norms(layout.HEAD_NORMS, heads.head_dim)
    for name, target in (*layout.attention(heads), *head_norms):
        if name not in absent:
            yield name, target


def _per_layer_inputs(config: Any) -> Entries:
    if size := config.hidden_size_per_layer_input:
        width = config.num_hidden_layers * size
        table = (config.vocab_size_per_layer_input, width)
        projection = (width, config.hidden_size)
        yield from layout.linear(
            "per_layer_token_embd", "model.embed_tokens_per_layer", table
        )
        yield from layout.linear(
            "per_layer_model_proj", "model.per_layer_model_projection", projection
        )
        yield from layout.norms(
            {"per_layer_proj_norm": "model.per_layer_projection_norm"}, size
        )


def _unloaded(config: Any) -> list[str]:
    """The first checkpoints have keys and values even in layers that share a cache."""
    layers = _sharing_layers(config)
    return [f"blk.{index}.{name}" for index in layers for name in _CACHE_WRITERS]


GEMMA4 = Architecture(_config, _layer, extras=_per_layer_inputs, unloaded=_unloaded)
