"""Picks each token's experts. vLLM's routers call its CUDA extension for that."""

from collections.abc import Callable
from functools import partial

import torch

_OUTPUTS = "Tensor(a!) weights, Tensor(b!) ids, Tensor(c!) sources"
_INPUTS = "Tensor logits, bool renormalize, Tensor? bias"

_library = torch.library.Library("_moe_C", "FRAGMENT")


def top_experts(
    scores: torch.Tensor, top_k: int, renormalize: bool, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Weights and ids, [num_tokens, top_k]. `bias` steers the choice alone."""
    if bias is None:
        weights, ids = scores.topk(top_k)
    else:
        ids = (scores + bias).topk(top_k).indices
        weights = scores.gather(1, ids)
    if renormalize:
        total = weights.sum(dim=1, keepdim=True)
        # Every sigmoid of a row can underflow to 0.
        weights = weights / total.masked_fill(total == 0, 1)
    return weights, ids


def define_routing_operators() -> None:
    # First, since it loads the extension if there is one, which defines these names.
    import vllm._custom_ops  # noqa: F401

    operators: dict[str, tuple[Callable[..., None], str]] = {
        "topk_softmax": (partial(_topk, lambda x: x.softmax(1)), "Tensor? is_padding"),
        "topk_sigmoid": (_topk_sigmoid, "float factor, Tensor? is_padding"),
    }
    for name, (function, rest) in operators.items():
        if not hasattr(torch.ops._moe_C, name):
            _library.define(f"{name}({_OUTPUTS}, {_INPUTS}, {rest}) -> ()")
        _library.impl(name, function, "CompositeExplicitAutograd")


# vLLM's callers throw `sources` away, so it is left unwritten.
def _topk(
    score: Callable[[torch.Tensor], torch.Tensor],
    weights: torch.Tensor,
    ids: torch.Tensor,
    sources: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool,
    bias: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
) -> None:
    chosen = top_experts(score(logits.float()), ids.shape[1], renormalize, bias)
    weights.copy_(chosen[0])
    ids.copy_(chosen[1])
    if is_padding is not None:
        weights.masked_fill_(is_padding[:, None], 0)
        ids.masked_fill_(is_padding[:, None], -1)


def _topk_sigmoid(
    weights: torch.Tensor,
    ids: torch.Tensor,
    sources: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool,
    bias: torch.Tensor | None = None,
    factor: float = 1.0,
    is_padding: torch.Tensor | None = None,
) -> None:
    _topk(torch.sigmoid, weights, ids, sources, logits, renormalize, bias, is_padding)
    weights *= factor
