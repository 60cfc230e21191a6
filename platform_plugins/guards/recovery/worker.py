"""Recovery in a worker: traces a request's steps, and cures or names what it finds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from platform_plugins.guards.base import Messages, WorkerPart
from platform_plugins.guards.recovery.scheduler import Case, Diagnose, Report, Trace
from platform_plugins.guards.shared import advice
from platform_plugins.guards.shared.fault import Diagnosis
from platform_plugins.guards.shared.held_model import HeldModel
from platform_plugins.guards.shared.peaks import (
    Peak,
    collapse,
    first_bad,
    head_peak,
    merge,
    profile,
)
from platform_plugins.guards.shared.ranks import gather
from platform_plugins.guards.shared.sites import LOGITS, Plan
from platform_plugins.guards.shared.tracing import record
from platform_plugins.guards.shared.widener import NoHeadroom, Widener

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


@dataclass(frozen=True)
class _Finding:
    """A request's first step with a bad value, on one rank."""

    peaks: list[Peak]
    collapse: Peak | None
    plan: Plan
    has_bad_features: bool


class RecoveryWorker(WorkerPart):
    _recompilation: Iterator[None] | None = None

    def loaded(self) -> None:
        self._model = HeldModel.of(self.runner)
        self._findings: dict[str, _Finding] = {}

    def turn_off(self) -> None:
        """Or a widened model would stay uncompiled for ever."""
        if self._widener and HeldModel.of(self.runner).step_cache.is_stale:
            self._recompilation = self._widener.fold_and_recompile()
        for _ in self._recompilation or ():
            pass

    def before_step(self, step: SchedulerOutput) -> None:
        for request_id in step.finished_req_ids:
            self._findings.pop(request_id, None)

    @contextmanager
    def around_step(self, step: SchedulerOutput, orders: Messages) -> Iterator[None]:
        if (trace := orders.read(Trace)) is None:
            yield
            return
        model = self._model
        with (
            model.uncompiled_step() as batches,
            record(model.layers, lambda: batches[-1].num_tokens_after_padding) as calls,
        ):
            yield
        structure = self._widener.structure if self._widener else {}
        for index, request_id in enumerate(batches[-1].req_ids if batches else ()):
            if request_id in trace.request_ids and request_id not in self._findings:
                rows = slice(
                    *batches[-1].query_start_loc_np[index : index + 2].tolist()
                )
                peaks, _ = profile(calls, structure, self._plan, rows)
                zero = collapse(calls, rows)
                if zero or first_bad(peaks):
                    self._findings[request_id] = _Finding(
                        peaks, zero, self._plan, self._has_bad_features(request_id)
                    )

    def add_findings(self, orders: Messages, findings: Messages) -> None:
        if (asked := orders.read(Diagnose)) is None:
            return
        findings.put(report := Report())
        if self._widener and asked.narrow_to is not None:
            report.outdates_cache = self._widener.narrow(asked.narrow_to)
        for request_id, case in asked.cases.items():
            report.diagnoses[request_id] = self._diagnose(request_id, case, report)
        if asked.recompile:
            self._go_on_recompiling()
        report.is_recompiling = self._recompilation is not None
        report.uncompiled = self._model.step_cache.is_stale

    def _go_on_recompiling(self) -> None:
        if self._recompilation is None and self._widener:
            self._recompilation = self._widener.fold_and_recompile()
        try:
            next(self._recompilation or iter(()))
        except StopIteration:
            self._recompilation = None

    def _diagnose(self, request_id: str, case: Case, report: Report) -> Diagnosis:
        stages = gather(self._findings.pop(request_id, None))
        found = [list(filter(None, ranks)) for ranks in stages]
        findings = [finding for ranks in found for finding in ranks]
        bad = first_bad(merge([[f.peaks for f in ranks] for ranks in found]))
        bad = bad or next((f.collapse for f in findings if f.collapse), None)
        in_float16 = self._model.dtype == torch.float16
        if bad is None:
            if in_float16 and case.may_widen and case.has_infinite_logits:
                return self._widen_head()
            return Diagnosis(advice.for_head(self.config), is_overflow=in_float16)
        if any(finding.has_bad_features for finding in findings):
            where = "in the encoder's features of an image, a video or a sound"
            return Diagnosis(
                advice.for_encoder(self.config), where, None, {}, in_float16
            )
        value = f"{bad.value:.3g}" if bad.value else "a collapse to zero"
        diagnosis = partial(Diagnosis, where=f"{value} in {bad}", kernel=bad.kernel)
        if math.isfinite(bad.value):
            return diagnosis(advice.DAMAGED_WEIGHTS)
        if math.isnan(bad.value) and bad.site is None:
            return diagnosis(advice.for_kernel(self.config))
        site, diagnosis = bad.site or "", partial(diagnosis, is_overflow=in_float16)
        if not case.may_widen:
            return diagnosis(advice.for_overflow(self.config))
        if self._widener is None:
            return diagnosis(
                advice.for_overflow(self.config, self.dispatcher.off["headroom"])
            )
        # Another request may have had it widened since.
        if self._plan.get(site, 0) <= findings[0].plan.get(site, 0):
            try:
                report.outdates_cache |= self._widener.widen(bad)
            except NoHeadroom as why:
                return diagnosis(advice.for_overflow(self.config, str(why)))
        return diagnosis("", widening={site: self._plan[site]})

    def _widen_head(self) -> Diagnosis:
        why = None
        if self._widener is not None and LOGITS not in self._plan:
            try:
                self._widener.widen(head_peak(math.inf))
            except NoHeadroom as error:
                why = str(error)
            else:
                widening = {LOGITS: self._plan[LOGITS]}
                return Diagnosis("", widening=widening, is_overflow=True)
        return Diagnosis(advice.for_head(self.config, why), is_overflow=True)

    def _has_bad_features(self, request_id: str) -> bool:
        if (cache := self.runner.encoder_cache) is None:
            return False
        names = (item.identifier for item in cache.mm_features.get(request_id, ()))
        held = filter(lambda x: x is not None, map(cache.encoder_outputs.get, names))
        return not all(features.isfinite().all() for features in held)

    @property
    def _widener(self) -> Widener | None:
        return self.dispatcher.find(Widener)

    @property
    def _plan(self) -> Plan:
        return self._widener.plan if self._widener else {}
