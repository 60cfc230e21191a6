"""The time by which a guard decides anything that changes a step."""

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_SECONDS_FOR_A_STEP = 0.025


def each_rank_schedules(config: "VllmConfig") -> bool:
    """Then a rank that decides otherwise leaves the others waiting for ever."""
    parallel = config.parallel_config
    is_external = parallel.distributed_executor_backend == "external_launcher"
    return is_external and parallel.world_size > 1


class Clock:
    """Where each rank schedules, it counts steps: only on those do all ranks agree."""

    def __init__(self, config: "VllmConfig") -> None:
        self.counts_steps = each_rank_schedules(config)
        self.steps = 0

    def now(self) -> float:
        """In seconds."""
        if self.counts_steps:
            return self.steps * _SECONDS_FOR_A_STEP
        return time.monotonic()
