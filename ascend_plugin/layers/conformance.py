"""Holds the fused small operators and expert routing to float64 references."""

from collections.abc import Callable
from functools import partial

import torch

from ascend_plugin.layers import fused
from ascend_plugin.layers.routing import top_experts
from platform_plugins.kernels.conformance import layers
from platform_plugins.kernels.conformance.compare import TOLERANCES, compare
from platform_plugins.kernels.conformance.runner import Check, Mismatch, Verified

NAME = "ascend"


def _routing_survives_nan(bench: layers.Bench) -> Verified:
    """A NaN must reach the sentinel, and not become an expert that does not exist."""
    logits = bench.draw(4, 60, size=4)
    logits[1, 5] = torch.nan
    scores = bench.send(logits).float().softmax(dim=1)
    launch = partial(top_experts, scores, 4, True, None)
    weights, ids = (tensor.cpu() for tensor in launch())
    if ids.min() < 0 or ids.max() >= logits.shape[1]:
        raise Mismatch("chose an expert that does not exist")
    expected = logits.topk(4).values.softmax(dim=1)
    error = compare(weights.double(), expected, TOLERANCES[torch.float32])
    return Verified(error, launch)


def _rotate_pair(
    x: torch.Tensor, table: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    """As in a model, queries and keys lie side by side in each token's row."""
    positions = torch.arange(len(x), device=x.device)
    pair = x[:, :-1], x[:, -1:]
    turned = fused.rotate_pair(positions, *pair, table, x.shape[-1], interleaved)
    return torch.cat(turned, dim=1)


_pair = partial(layers.rotary, rotate=_rotate_pair)
CASES: dict[str, Callable[[layers.Bench], Verified]] = layers.CASES | {
    "rotary pair": _pair,
    "rotary pair, one token": partial(_pair, shape=(1, 2, 64)),
    "rotary pair, long": partial(_pair, shape=(4100, 2, 64)),
    "rotary pair, partial": partial(_pair, rotary_dim=32, interleaved=True),
    "rotary pair, NaN": partial(_pair, nan=True),
    "routing, NaN": _routing_survives_nan,
}


def checks(device: torch.device) -> list[Check]:
    return layers.checks(NAME, fused, device, CASES)
