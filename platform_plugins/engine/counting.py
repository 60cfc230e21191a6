"""What the guards in vLLM's scheduler share: the options, and their counts."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import SchedulerStats

from platform_plugins.engine.metrics import GuardCounts
from platform_plugins.options import read_options


class CountingScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._options = read_options(self.vllm_config.additional_config)
        self._guard_counts = GuardCounts()

    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None:
            self._guard_counts.move_to(stats)
        return stats
