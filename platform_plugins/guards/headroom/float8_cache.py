"""Scales for a float8 KV cache. Where a checkpoint has none, vLLM's 1.0 saturates."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from vllm.platforms import current_platform

from platform_plugins.guards.shared.tracing import Call, Kind

CACHE_DTYPES = ("fp8", "fp8_e4m3")
_ROOM = 4  # for prompts that go further than calibration

Scales = dict[tuple[Any, str], float]
"""By attention layer and "q", "k" or "v". Some kernels quantize the query too."""


def fitted(calls: Sequence[Call]) -> Scales:
    """Only those that must grow."""
    limit = torch.finfo(current_platform.fp8_dtype()).max / _ROOM
    scales: Scales = {}
    for call in calls:
        layer = call.layer.module
        if (
            call.layer.kind is not Kind.ATTENTION
            or call.layer.is_latent
            or layer.kv_cache_dtype not in CACHE_DTYPES
            or (layer._k_scale != 1).any()
            or (layer._v_scale != 1).any()
        ):
            continue
        source = layer.kv_sharing_target_layer_name
        for (writer, name), scale in list(scales.items()):
            if writer.layer_name == source and name != "q":
                scales[layer, name] = scale
        for name, peaks in zip(
            "q" if source else "qkv", call.input_peaks, strict=False
        ):
            if limit < (peak := float(peaks.max())) < math.inf:
                scales[layer, name] = 2.0 ** math.ceil(math.log2(peak / limit))
    return scales


@torch.inference_mode()
def put(scales: Scales) -> None:
    for (layer, name), scale in scales.items():
        getattr(layer, f"_{name}_scale").fill_(scale)
        setattr(layer, f"_{name}_scale_float", scale)
        if name != "q":
            getattr(layer, f"_{name}_scale_cpu").fill_(scale)
