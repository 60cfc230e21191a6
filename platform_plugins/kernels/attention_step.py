"""One step's batch, for attention kernels that are planned on the host."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

Plan = TypeVar("Plan")


@dataclass
class AttentionStep:
    num_actual_tokens: int
    query_start_loc: list[int]
    seq_lens: list[int]
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    """[num_actual_tokens]"""
    all_have_slots: bool
    """No slot is -1, which spares a plan from reading them back from the device."""
    _plans: dict[Hashable, Any] = field(default_factory=dict)

    def planned(self, kind: Hashable, plan: Callable[[], Plan]) -> Plan:
        """The first layer of each kind plans the step, and the others reuse that."""
        if kind not in self._plans:
            self._plans[kind] = plan()
        return self._plans[kind]
