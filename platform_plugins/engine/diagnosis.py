"""Recovery in a worker: traces a request's steps, and cures or names what it finds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import partial

from vllm.config import VllmConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch

from platform_plugins.engine.headroom import HeadroomGuard
from platform_plugins.engine.held_model import HeldModel
from platform_plugins.guards import advice
from platform_plugins.guards.headroom.peaks import (
    Peak,
    collapse,
    first_bad,
    merge,
    profile,
)
from platform_plugins.guards.headroom.planning import NoHeadroom
from platform_plugins.guards.headroom.structure import Plan, Structure
from platform_plugins.guards.recovery import Diagnosis, Report
from platform_plugins.guards.tracing import record


@dataclass(slots=True)
class ReportingOutput(ModelRunnerOutput):
    report: Report = field(default_factory=Report)

    @classmethod
    def of(cls, output: ModelRunnerOutput, report: Report) -> "ReportingOutput":
        stock = {f.name: getattr(output, f.name) for f in fields(ModelRunnerOutput)}
        return cls(**stock, report=report)


@dataclass(frozen=True)
class _Finding:
    """A request's first step with a bad value, on one rank."""

    peaks: list[Peak]
    collapse: Peak | None
    plan: Plan


class Diagnostician:
    def __init__(
        self, config: VllmConfig, model: HeldModel, headroom: HeadroomGuard
    ) -> None:
        self._config, self._model, self._headroom = config, model, headroom
        self.batch: InputBatch | None = None
        """The latest step's."""
        self._findings: dict[str, _Finding] = {}

    @contextmanager
    def tracing(self, request_ids: frozenset[str]) -> Iterator[None]:
        def num_rows() -> int:
            assert self.batch is not None
            return int(self.batch.num_tokens_after_padding)

        self.batch = None
        model = self._model
        with model.step_cache.bypass(), record(model.layers, num_rows) as calls:
            yield
        if (batch := self.batch) is None:
            return
        keeper = self._headroom.keeper
        structure = keeper.structure if keeper else Structure()
        for index, request_id in enumerate(batch.req_ids):
            if request_id in request_ids and request_id not in self._findings:
                rows = slice(*batch.query_start_loc_np[index : index + 2].tolist())
                peaks = profile(calls, structure, self._plan, rows).peaks
                zero = collapse(calls, rows)
                if zero or first_bad(peaks):
                    self._findings[request_id] = _Finding(peaks, zero, self._plan)

    def forget(self, request_ids: set[str]) -> None:
        for request_id in request_ids:
            self._findings.pop(request_id, None)

    def diagnose(self, request_id: str, report: Report) -> Diagnosis:
        """All ranks call it together, between steps."""
        stages = self._model.gather(self._findings.pop(request_id, None))
        found = [list(filter(None, ranks)) for ranks in stages]
        findings = [finding for ranks in found for finding in ranks]
        bad = first_bad(merge([[f.peaks for f in ranks] for ranks in found]))
        bad = bad or next((f.collapse for f in findings if f.collapse), None)
        if bad is None:
            return Diagnosis(advice.for_head(self._config))
        value = f"{bad.value:.3g}" if bad.value else "a collapse to zero"
        diagnosis = partial(Diagnosis, where=f"{value} in {bad}", kernel=bad.kernel)
        if math.isfinite(bad.value):
            return diagnosis(advice.DAMAGED_WEIGHTS)
        if math.isnan(bad.value) and bad.site is None:
            return diagnosis(advice.for_kernel(self._config))
        site = bad.site or ""
        # Another request may have had it widened since.
        if self._plan.get(site, 0) <= findings[0].plan.get(site, 0):
            try:
                report.outdates_cache |= self._headroom.widen(bad)
            except NoHeadroom as why:
                return diagnosis(advice.for_overflow(self._config, str(why)))
            report.widened += 1
        return diagnosis("", widening={site: self._plan[site]})

    @property
    def _plan(self) -> Plan:
        keeper = self._headroom.keeper
        return keeper.plan if keeper else {}
