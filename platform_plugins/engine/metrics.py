"""The `vllm:guard_*` counters.

The guards act in the engine's process and /metrics lives in the API server's. Counts
cross as extra keys in the one free-form field of vLLM's scheduler stats.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import product
from typing import Any

import prometheus_client
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import AggregateStatLoggerBase
from vllm.v1.metrics.stats import SchedulerStats

from platform_plugins import __version__
from platform_plugins.guards import runaway
from platform_plugins.guards.sentinel import CAUSES
from platform_plugins.options import GUARDS, read_options


@dataclass(frozen=True)
class Metric:
    name: str
    documentation: str
    causes: tuple[str, ...] = ()
    """The values of its own label, if it has one."""

    def key(self, cause: str | None) -> str:
        return f"{self.name}/{cause}"


FLAGGED = Metric(
    "vllm:guard_flagged_tokens",
    "Times that the sentinel found no token could be drawn from a request's logits.",
    CAUSES,
)
FAILED = Metric(
    "vllm:guard_failed_requests", "Requests that a guard ended with an error.", CAUSES
)
EVICTED = Metric(
    "vllm:guard_evicted_blocks", "KV cache blocks evicted after a fault in the model."
)
RECOMPUTED = Metric(
    "vllm:guard_recomputations", "Times that a flagged request was computed again."
)
TRACED = Metric(
    "vllm:guard_traces", "Times that a fault was traced to its first bad value."
)
RESCALED = Metric(
    "vllm:guard_headroom_rescales",
    "Sites that headroom rescaled, at load or to cure a request.",
    ("calibration", "request"),
)
PREFLIGHT = Metric(
    "vllm:guard_preflight_findings",
    "Faults in the weights that preflight would have refused, in observe mode.",
)
RUNAWAY = Metric(
    "vllm:guard_runaway_requests",
    "Requests whose output under a grammar could not end by itself.",
    runaway.CAUSES,
)
ENABLED = Metric(
    "vllm:guard_enabled",
    "1 for a guard that is at work or has nothing to do, and 0 for one that is off.",
    GUARDS,
)
METRICS = (FLAGGED, FAILED, EVICTED, RECOMPUTED, TRACED, RESCALED, PREFLIGHT, RUNAWAY)


class GuardCounts:
    """Counts in the engine that the API server has not been sent yet."""

    def __init__(self) -> None:
        self._pending: Counter[str] = Counter()

    def add(self, metric: Metric, cause: str | None = None, amount: int = 1) -> None:
        self._pending[metric.key(cause)] += amount

    def move_to(self, stats: SchedulerStats) -> None:
        stats.num_kv_fetch_reqs_by_stage.update(self._pending)
        self._pending.clear()


class GuardStatLogger(AggregateStatLoggerBase):
    """Build it after vLLM's Prometheus logger, which unregisters all `vllm:` names."""

    def __init__(self, vllm_config: VllmConfig, engine_indexes: list[int]) -> None:
        model_name = vllm_config.model_config.served_model_name
        self._series: dict[tuple[int, str], Any] = {}
        for metric in METRICS:
            labels = ["model_name", "engine", *(["cause"] if metric.causes else [])]
            counter = prometheus_client.Counter(
                metric.name, metric.documentation, labels
            )
            for engine in engine_indexes:
                # Every series starts at zero, so that `increase()` sees its first step.
                for cause in metric.causes or (None,):
                    values = [model_name, str(engine), cause][: len(labels)]
                    self._series[engine, metric.key(cause)] = counter.labels(*values)
        labels = ["model_name", "engine", "guard", "mode", "version"]
        gauge = prometheus_client.Gauge(
            ENABLED.name, ENABLED.documentation, labels, multiprocess_mode="max"
        )
        mode = read_options(vllm_config.additional_config).guards
        # A guard counts as off until the workers say otherwise, which they do once.
        for engine, guard in product(engine_indexes, ENABLED.causes):
            series = gauge.labels(model_name, engine, guard, mode, __version__)
            self._series[engine, ENABLED.key(guard)] = series

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: Any,
        mm_cache_stats: Any = None,
        engine_idx: int = 0,
    ) -> None:
        if scheduler_stats is None:
            return
        counts = scheduler_stats.num_kv_fetch_reqs_by_stage
        for key in [key for key in counts if (engine_idx, key) in self._series]:
            self._series[engine_idx, key].inc(counts.pop(key))

    def log_engine_initialized(self) -> None:
        """Required by the base class; there is nothing to log."""
