"""The tensors that a model needs: their names in the file, and how to restore them.

`config` is anything with the attributes of the model's Transformers config.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from platform_plugins.quantization.gguf.file import GgufFile

Change = Callable[[torch.Tensor], torch.Tensor]
Weights = Iterator[tuple[str, torch.Tensor]]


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
    unmix: Change | None = None
    """On the first part of a fused tensor: brings each part's rows together."""


# Entries with the same name in the file are the parts of one tensor, in order.
Entries = Iterable[tuple[str, Target]]


@dataclass(frozen=True)
class Architecture:
    config: Callable[[GgufFile], dict[str, Any]]
    """Reads the `config.json`, and refuses a variant that would be served wrongly."""
    layer: Callable[[GgufFile, Any, int], Entries]
    """One layer's tensors, named from inside the layer on both sides."""
    offset_norm: bool = False
    """Whether the last norm is of the kind that `norms` calls offset."""
    extras: Callable[[Any], Entries] | None = None
    """Tensors outside the layers, besides the embedding, last norm and head."""
    unloaded: Callable[[Any], Iterable[str]] | None = None
    """Tensors that a file may have, but that are not among the model's weights."""
    regroup: Callable[[GgufFile, Weights], Weights] | None = None
    """Joins tensors that the file keeps apart."""

    def tensors(self, file: GgufFile, config: Any) -> Entries:
        table = (config.vocab_size, config.hidden_size)
        yield from linear("token_embd", "model.embed_tokens", table)
        last_norm = {"output_norm": "model.norm"}
        yield from norms(last_norm, config.hidden_size, self.offset_norm)
        if not config.tie_word_embeddings:
            yield from linear("output", "lm_head", table)
        if self.extras:
            yield from self.extras(config)
        for index in range(config.num_hidden_layers):
            for name, target in self.layer(file, config, index):
                full_name = f"model.layers.{index}.{target.name}"
                yield f"blk.{index}.{name}", replace(target, name=full_name)


TWO_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
# The same two, as later architectures name them.
TWO_NORMS_RENAMED = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}


def norms(modules: dict[str, str], size: int, offset: bool = False) -> Entries:
    """An offset norm multiplies by 1 + weight, and llama.cpp stores the sum."""
    convert = partial(torch.sub, other=1) if offset else None
    for name, module in modules.items():
        yield f"{name}.weight", Target(f"{module}.weight", (size,), convert=convert)


def linear(
    name: str,
    module: str,
    shape: tuple[int, ...],
    bias: bool = False,
    reorder: Change | None = None,
) -> Entries:
    yield f"{name}.weight", Target(f"{module}.weight", shape, True, reorder)
    if bias:
        yield f"{name}.bias", Target(f"{module}.bias", shape[:-1], False, reorder)


def head_size(config: Any) -> int:
    size = getattr(config, "head_dim", None)
    return size or config.hidden_size // config.num_attention_heads


def attention(
    config: Any,
    bias: bool = False,
    out_bias: bool = False,
    rotary: Change | None = None,
    gated: bool = False,
) -> Entries:
    """`rotary` reorders queries and keys. `gated` puts a gate beside each query."""
    hidden, size = config.hidden_size, head_size(config)
    width, kv = config.num_attention_heads * size, config.num_key_value_heads * size
    query = 2 * width if gated else width
    yield from linear("attn_q", "self_attn.q_proj", (query, hidden), bias, rotary)
    yield from linear("attn_k", "self_attn.k_proj", (kv, hidden), bias, rotary)
    yield from linear("attn_v", "self_attn.v_proj", (kv, hidden), bias)
    yield from linear("attn_output", "self_attn.o_proj", (hidden, width), out_bias)


def gated(
    suffix: str,
    parent: str,
    shape: tuple[int, ...],
    modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    bias: bool = False,
) -> Entries:
    gate, up, down = (f"{parent}.{module}" for module in modules)
    transposed = (*shape[:-2], shape[-1], shape[-2])
    yield from linear(f"ffn_gate{suffix}", gate, shape, bias)
    yield from linear(f"ffn_up{suffix}", up, shape, bias)
    yield from linear(f"ffn_down{suffix}", down, transposed, bias)


def mlp(config: Any, bias: bool = False) -> Entries:
    return gated("", "mlp", (config.intermediate_size, config.hidden_size), bias=bias)


def router(module: str, count: int, hidden_size: int) -> Entries:
    yield "ffn_gate_inp.weight", Target(f"{module}.weight", (count, hidden_size))
