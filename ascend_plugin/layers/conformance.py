"""Holds the fused small operators and expert routing to float64 references."""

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


CASES = layers.CASES | {"routing, NaN": _routing_survives_nan}


def checks(device: torch.device) -> list[Check]:
    return layers.checks(NAME, fused, device, CASES)
