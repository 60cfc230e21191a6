"""Moves vLLM's kernels that sum in fp32 ahead of those that sum in 16 bits.

None is removed: a format may have no other kernel. This is a patch because vLLM can be
told only to disable a linear kernel, or to use one backend for all experts.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cache

from vllm.model_executor.layers.quantization.utils.humming import priority
from vllm.triton_utils.dispatcher import register_kernels

Candidate = type | Enum
"""A linear kernel's class, or a backend for experts."""

_ranks_experts = False


@cache
def rank_stock_gemms(order: tuple[str, ...], with_experts: bool) -> None:
    vllms_order = priority.prioritize_humming

    def ranked(kernels: list[Candidate], *args: int | None) -> list[Candidate]:
        kernels = vllms_order(kernels, *args)
        are_experts = any(isinstance(kernel, Enum) for kernel in kernels)
        if are_experts and not (with_experts or _ranks_experts):
            return kernels
        return _with_safe_ones_first(kernels, order)

    # Every list of linear and expert kernels passes through this function.
    register_kernels({f"{priority.__name__}.prioritize_humming": ranked})


@contextmanager
def ranking_experts() -> Iterator[None]:
    global _ranks_experts
    _ranks_experts = True
    try:
        yield
    finally:
        _ranks_experts = False


def _with_safe_ones_first(
    kernels: list[Candidate], order: tuple[str, ...]
) -> list[Candidate]:
    """Each that `order` names goes just before any that it names later."""
    places = {}
    for kernel in kernels:
        name = (kernel.name if isinstance(kernel, Enum) else kernel.__name__).lower()
        if found := [i for i, pattern in enumerate(order) if re.search(pattern, name)]:
            places[kernel] = found[0]
    ranked: list[Candidate] = []
    for kernel in kernels:
        worse = [
            index
            for index, earlier in enumerate(ranked)
            if kernel in places and places.get(earlier, -1) > places[kernel]
        ]
        ranked.insert(worse[0] if worse else len(ranked), kernel)
    return ranked
