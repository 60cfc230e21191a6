"""Exchanges between a model's ranks, each of which must make the same calls.

A rank whose hook has failed makes no more of that hook's calls. It gathers failures
instead, and that ends the hook on the other ranks too.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from vllm.distributed import GroupCoordinator, get_pp_group, get_tp_group

T = TypeVar("T")


class OtherRankFailed(Exception):
    """It has left the hook that this rank is in."""


@dataclass(frozen=True)
class _Failures:
    by_guard: dict[str, str]


def gather(item: T) -> list[list[T]]:
    """Every rank's item, by pipeline stage."""
    return gather_in(get_pp_group(), gather_in(get_tp_group(), item))


def agree(verdict: bool) -> bool:
    """Whether it is true on all of this stage's ranks."""
    return all(gather_in(get_tp_group(), verdict))


def gather_in(group: GroupCoordinator, item: T) -> list[T]:
    items = _all_gather(group, item)
    if any(isinstance(other, _Failures) for other in items):
        raise OtherRankFailed
    return items


def gather_failures(ours: dict[str, str]) -> dict[str, str]:
    """Why, for each guard that has failed on any rank."""
    failures = _Failures(dict(ours))
    for group in (get_tp_group(), get_pp_group()):
        items = _all_gather(group, failures)
        while not all(isinstance(item, _Failures) for item in items):
            items = _all_gather(group, failures)  # some were still in the hook
        failures = _Failures({k: v for i in items for k, v in i.by_guard.items()})
    return failures.by_guard


def _all_gather(group: GroupCoordinator, item: object) -> list[Any]:
    items = [item] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(items, item, group=group.cpu_group)
    return items
