"""The `vllm:guard_*` counters.

The guards act in the engine's process and /metrics lives in the API server's. Counts
cross as extra keys in the one free-form field of vLLM's scheduler stats.
"""

from __future__ import annotations

from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import prometheus_client
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import AggregateStatLoggerBase, StatLoggerManager

from platform_plugins import __version__, reliance
from platform_plugins.guards import GUARDS
from platform_plugins.guards.base import ENABLED, FAILED, Metric
from platform_plugins.mixing import Stock, patch
from platform_plugins.options import options_of

if TYPE_CHECKING:
    from vllm.v1.metrics.stats import IterationStats, SchedulerStats

_gauges: dict[tuple[int, str], prometheus_client.Gauge] = {}
"""By engine and key."""
_off_here: set[str] = set()


def counters() -> list[Metric]:
    return [FAILED, *(metric for guard in GUARDS for metric in guard.metrics)]


def show_as_off(guard: str) -> None:
    """Its part in this front end has failed, which no engine knows."""
    _off_here.add(ENABLED.key(guard))
    for (_, key), gauge in _gauges.items():
        if key in _off_here:
            gauge.set(0)


def add_to_vllms_metrics() -> None:
    @patch(StatLoggerManager, "__init__")
    def add_our_logger(
        stock: Stock,
        self: StatLoggerManager,
        vllm_config: VllmConfig,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        stock(self, vllm_config, *args, **kwargs)
        # First, so that it takes our counts out of the stats before others read them.
        self.stat_loggers.insert(0, GuardStatLogger(vllm_config, self.engine_indexes))


class GuardStatLogger(AggregateStatLoggerBase):
    """Build it after vLLM's Prometheus logger, which unregisters all `vllm:` names."""

    counts_for_guards = True

    def __init__(self, vllm_config: VllmConfig, engine_indexes: list[int]) -> None:
        model_name = vllm_config.model_config.served_model_name
        self._series: dict[tuple[int, str], Any] = {}
        for metric in counters():
            labels = ["model_name", "engine", *(["cause"] if metric.causes else [])]
            kind: Any = prometheus_client.Counter
            if metric.is_gauge:
                kind = partial(prometheus_client.Gauge, multiprocess_mode="max")
            counter = kind(metric.name, metric.documentation, labels)
            for engine in engine_indexes:
                # Every series starts at zero, so that `increase()` sees its first step.
                for cause in metric.causes or (None,):
                    values = [model_name, str(engine), cause][: len(labels)]
                    self._series[engine, metric.key(cause)] = counter.labels(*values)
        labels = ["model_name", "engine", "guard", "mode", "version"]
        gauge = prometheus_client.Gauge(
            ENABLED.name, ENABLED.documentation, labels, multiprocess_mode="mostrecent"
        )
        mode = options_of(vllm_config).guards
        _gauges.clear()
        for engine, guard in product(engine_indexes, GUARDS):
            series = gauge.labels(model_name, engine, guard.name, mode, __version__)
            _gauges[engine, ENABLED.key(guard.name)] = series
            if guard.api and reliance.broken("api"):
                _off_here.add(ENABLED.key(guard.name))
            # It counts as off until the engine tells the first front end otherwise.
            if vllm_config.parallel_config._api_process_rank <= 0:
                series.set(0)

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: IterationStats | None,
        mm_cache_stats: Any = None,
        engine_idx: int = 0,
    ) -> None:
        if scheduler_stats is None:
            return
        counts = scheduler_stats.num_kv_fetch_reqs_by_stage
        for key in [key for key in counts if key.startswith("vllm:guard_")]:
            if series := self._series.get((engine_idx, key)):
                series.inc(counts[key])
            elif gauge := _gauges.get((engine_idx, key)):
                gauge.set(0 if key in _off_here else counts[key])
            del counts[key]

    def log_engine_initialized(self) -> None:
        """Required by the base class; there is nothing to log."""
