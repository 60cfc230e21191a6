"""Recovery in a worker: traces a request's steps, and cures or names what it finds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields

from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch

from platform_plugins.engine.headroom import HeadroomGuard
from platform_plugins.engine.held_model import HeldModel
from platform_plugins.guards.headroom.peaks import Peak, first_bad, merge, profile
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


class Diagnostician:
    def __init__(self, model: HeldModel, headroom: HeadroomGuard) -> None:
        self._overflow = (
            f"That is an overflow of {str(model.dtype).removeprefix('torch.')}: serve "
            "with a wider --dtype, or try --fp32-reduce all."
        )
        self._model, self._headroom = model, headroom
        self.batch: InputBatch | None = None
        """The latest step's."""
        # For each request, its first step with a bad value, and the plan at that time.
        self._findings: dict[str, tuple[list[Peak], Plan]] = {}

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
                if first_bad(peaks):
                    self._findings[request_id] = peaks, self._plan

    def forget(self, request_ids: set[str]) -> None:
        for request_id in request_ids:
            self._findings.pop(request_id, None)

    def diagnose(self, request_id: str) -> Diagnosis:
        """All ranks call it together, between steps."""
        peaks, plan = self._findings.pop(request_id, ([], self._plan))
        stages = self._model.gather((peaks, plan == self._plan))
        bad = first_bad(merge([[p for p, _ in ranks if p] for ranks in stages]))
        if bad is None:
            return Diagnosis(None, "")
        where = f"{bad.value} in {bad}"
        if not all(current for ranks in stages for _, current in ranks):
            # Another request has had the plan widened since.
            return Diagnosis(where, "", retry=True)
        if bad.value != float("inf") and bad.site is None:
            return Diagnosis(where, _NOT_RANGE)
        try:
            outdates_cache = self._headroom.widen(bad)
        except NoHeadroom as why:
            return Diagnosis(where, f"{self._overflow} Headroom cannot help: {why}.")
        return Diagnosis(
            where, "", retry=True, widened=True, outdates_cache=outdates_cache
        )

    @property
    def _plan(self) -> Plan:
        keeper = self._headroom.keeper
        return keeper.plan if keeper else {}


_NOT_RANGE = (
    "The values before it were finite, which points to that kernel, its weights or the "
    "device: try --fp32-reduce all or another kernel, and run `vllm-platform selftest`."
)
