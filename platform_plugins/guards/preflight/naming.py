"""Puts a finding in the checkpoint's own words, which vLLM has renamed and fused."""

import math
from collections.abc import Collection, Iterable, Iterator
from difflib import SequenceMatcher
from typing import Any

import torch

from platform_plugins.guards.preflight.markers import Unfilled
from platform_plugins.guards.preflight.values import bounds, can_overflow, fits


def missing_name(unfilled: Unfilled, model: Any, present: Collection[str]) -> str:
    parent, _, leaf = unfilled.module.rpartition(".")
    if unfilled.parameter.startswith(("w13_", "w2_")):
        return f"{unfilled.parameter} of local expert {unfilled.shard} in {parent}"
    shards = getattr(model, "packed_modules_mapping", {}).get(leaf, [leaf])
    if len(shards) > unfilled.shard:
        leaf = shards[unfilled.shard]
    parts = [*parent.split("."), leaf, unfilled.parameter] if parent else []
    # The checkpoint's prefix is that of any other tensor in the same block.
    if numbered := [i for i, part in enumerate(parts) if part.isdigit() and i]:
        start = numbered[0] - 1
        block = ".".join(parts[start : start + 2]) + "."
        siblings = [name for name in present if f".{block}" in f".{name}"]
        if siblings:
            nearest = max(siblings, key=lambda name: _likeness(name, unfilled.module))
            return nearest[: nearest.index(block)] + ".".join(parts[start:])
    return ".".join(parts or [leaf, unfilled.parameter])


def blame(
    suspect: str, tensors: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype
) -> str | None:
    """What is wrong with the bad tensor that most likely filled `suspect`."""
    faults = dict(_faults(tensors, dtype))
    if not faults:
        return None
    name = max(faults, key=lambda name: _likeness(name, suspect))
    return f"{name} {faults[name]}"


def _faults(
    tensors: Iterable[tuple[str, torch.Tensor]], dtype: torch.dtype
) -> Iterator[tuple[str, str]]:
    for name, tensor in tensors:
        if not can_overflow(tensor):
            continue
        ends = bounds(tensor)
        if not math.isfinite(peak := float(ends.abs().max())):
            yield name, f"holds {peak}"
        elif not fits(name, ends):
            yield name, f"holds {peak:.3g}, which points to a damaged file"
        elif not ends.to(dtype).isfinite().all():
            short = str(dtype).removeprefix("torch.")
            cure = "serve with --dtype bfloat16 or float32"
            yield name, f"holds {peak:.6g}, which {short} cannot hold: {cure}"


def _likeness(a: str, b: str) -> float:
    return SequenceMatcher(None, a, b).ratio()
