"""A pass over the model that has no KV cache, and the attention that it needs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from platform_plugins.guards.shared.held_model import HeldModel
from platform_plugins.guards.shared.tracing import Call, Kind, Layer, record
from platform_plugins.mixing import replaced


def record_pass(
    model: HeldModel, tokens: Sequence[int]
) -> tuple[list[Call], torch.Tensor | None]:
    with (
        uncached_attention(model.module, model.layers),
        record(model.layers, lambda: len(tokens)) as calls,
    ):
        return calls, model.forward(tokens)


@contextmanager
def uncached_attention(
    model: torch.nn.Module, layers: Sequence[Layer]
) -> Iterator[None]:
    """With no cache, vLLM's attention returns zeros, which would hide the peaks."""
    written: dict[str, Any] = {}
    with ExitStack() as stack:
        for layer in layers:
            if layer.kind is Kind.ATTENTION:
                attend = (
                    partial(_attend_latent, layer.module)
                    if layer.is_latent
                    else partial(_attend, layer.module, written)
                )
                stack.enter_context(replaced(layer.module, "forward", attend))
        for module in filter(is_gated_delta, model.modules()):
            from platform_plugins.attention.gated_delta import uncached_forward

            advance = partial(uncached_forward, module)
            # One of vLLM's classes calls the second directly.
            for method in {"forward", "forward_cuda"} & set(dir(module)):
                stack.enter_context(replaced(module, method, advance))
        yield


def is_gated_delta(module: object) -> bool:
    # By name, since importing the class takes seconds.
    names = (cls.__name__ for cls in type(module).__mro__)
    return "QwenGatedDeltaNetAttention" in names


def _attend(
    layer: Any,
    written: dict[str, tuple[torch.Tensor, torch.Tensor]],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *_: Any,
    **__: Any,
) -> torch.Tensor:
    if source := layer.kv_sharing_target_layer_name:
        key, value = written[source]
    written[layer.layer_name] = key, value
    num_tokens, num_kv_heads = len(query), layer.num_kv_heads
    return _softmax_attention(
        query.reshape(num_tokens, num_kv_heads, -1, layer.head_size),
        key.reshape(num_tokens, num_kv_heads, -1),
        value.reshape(num_tokens, num_kv_heads, -1),
        layer.impl.scale,
        getattr(layer.impl, "logits_soft_cap", None),
        (layer.sliding_window or num_tokens) if layer.attn_type == "decoder" else None,
    )


def _attend_latent(
    layer: Any,
    query: torch.Tensor,
    latent: torch.Tensor,
    rotated: torch.Tensor,
    *_: Any,
    **__: Any,
) -> torch.Tensor:
    expanded = layer.kv_b_proj(latent)[0].unflatten(-1, (layer.num_heads, -1))
    key, value = expanded.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=-1)
    key = torch.cat([key, rotated.expand(-1, layer.num_heads, -1)], dim=-1)
    queries = query.reshape(len(query), layer.num_heads, 1, -1)
    return _softmax_attention(queries, key, value, layer.scale, None, len(query))


def _softmax_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    cap: float | None,
    window: int | None,
) -> torch.Tensor:
    """With no window, every token sees every other."""
    scores = torch.einsum("qhgd,khd->hgqk", queries.float(), keys.float()) * scale
    if cap:
        scores = (scores / cap).tanh() * cap
    if window:
        positions = torch.arange(len(queries), device=queries.device)
        behind = positions[:, None] - positions
        scores = scores.masked_fill((behind < 0) | (behind >= window), -torch.inf)
    sums = torch.einsum("hgqk,khd->qhgd", scores.softmax(dim=-1), values.float())
    return sums.flatten(1).to(queries.dtype)
