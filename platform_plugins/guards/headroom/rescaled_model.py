"""One model's headroom: planned at load, checked, and widened while serving."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig

from platform_plugins.guards.headroom import (
    calibration,
    folding,
    gemma4,
    obstacles,
    planning,
)
from platform_plugins.guards.headroom.head import HeadRescaler
from platform_plugins.guards.headroom.rescaling import LinearRescaler, rescalers
from platform_plugins.guards.headroom.structure import read_structure
from platform_plugins.guards.shared.held_model import HeldModel
from platform_plugins.guards.shared.peaks import (
    Peak,
    first_bad,
    head_peak,
    merge,
    profile,
)
from platform_plugins.guards.shared.ranks import gather
from platform_plugins.guards.shared.sites import LOGITS, STREAM, Plan
from platform_plugins.guards.shared.tracing import Call
from platform_plugins.guards.shared.widener import NoHeadroom
from platform_plugins.log import get_logger
from platform_plugins.spelling import suggest

logger = get_logger(__name__)

# Rounding moves a typical token's values by a few parts in a thousand. A layer that a
# plan misses is out by a factor of two or more.
_TOLERANCE = 0.03


@dataclass(frozen=True)
class Run:
    peaks: list[Peak]
    """Of the whole model."""
    rows: torch.Tensor
    """Of this rank's layers: see `profile`."""
    hidden_states: torch.Tensor | None


class RescaledModel:
    def __init__(
        self,
        model: HeldModel,
        tokens: Sequence[int],
        config: VllmConfig,
    ) -> None:
        self._model, self._tokens = model, tokens
        self._may_fold = not obstacles.is_offloaded(config)
        self.plan: Plan = {}
        self.highest: Peak | None = None
        """Of the calibration input, once a plan is in effect."""
        self.constants: list[object] = []
        """What compiled code and captured graphs hold of the plan."""
        calls, hidden_states = calibration.record_pass(self._model, tokens)
        if gemma4.is_gemma4(config.model_config.hf_text_config.model_type):
            self.structure = gemma4.read_structure(calls)
        else:
            move_cache = obstacles.may_move_cache(config)
            self.structure = read_structure(
                calls, model.hidden_size, model.is_last_stage, move_cache
            )
        head = HeadRescaler(model.module)
        barred = obstacles.barred_sites(config, self.structure, model.module)
        if head.obstacle:
            barred[LOGITS] = head.obstacle
        self._barred = dict(ChainMap(*(ranks[0] for ranks in gather(barred))))
        self._rescalers = rescalers(self.structure, model.module, model.is_first_stage)
        self._rescalers.append(head)
        self._linears = [r for r in self._rescalers if isinstance(r, LinearRescaler)]
        self._unscaled = self._summarize(calls, hidden_states)

    def calibrate(self, floor: Plan) -> None:
        """Leaves the best plan in effect, or none and raises `NoHeadroom`."""
        sites = {s for ranks in gather(self._sites()) for s in ranks[0]}
        if unknown := set(floor) - sites:
            site = min(unknown)
            raise NoHeadroom(f"the model has no site {site!r}. {suggest(site, sites)}")
        try:
            best, finite = planning.search(lambda plan: self._try(plan).peaks, floor)
            try:
                self._adopt(best)
            except NoHeadroom:
                if best == finite or not finite:
                    raise
                self._adopt(finite)
        except BaseException:
            self.apply({})
            raise

    def widen(self, bad: Peak) -> None:
        """Makes room for a value that overflowed, or changes nothing and raises."""
        before = self.plan
        plan = planning.widened(before, bad)
        try:
            self._adopt(plan, trusted=before)
        except BaseException:
            self.apply(before)
            raise

    def apply(self, plan: Plan) -> None:
        self.plan = plan
        self.constants = [rescaler.apply(plan) for rescaler in self._rescalers]

    def fold(self) -> None:
        try:
            if self._may_fold:
                for rescaler in self._linears:
                    folding.fold(rescaler, self.plan)
        except Exception:
            logger.exception("Headroom could not fold, so its multipliers stay.")
        self.apply(self.plan)

    def restore(self) -> Plan:
        """Puts the checkpoint's own weights back, and returns the plan that was on."""
        plan = self.plan
        for rescaler in self._linears:
            folding.unfold(rescaler)
        self.apply({})
        return plan

    def _sites(self) -> set[str]:
        roles = self.structure.values()
        values = [value for role in roles for value in (*role.inputs, *role.outputs)]
        return {LOGITS, *(value.site for value in values if value.site)}

    def moves_cache(self, site: str) -> bool:
        """Whether cached keys or values depend on the site's factor."""
        cached = [
            value
            for role in self.structure.values()
            if len(role.inputs) == 3
            for value in role.inputs[1:]
        ]
        here = any(site in (value.site, value.against) for value in cached)
        return any(any(ranks) for ranks in gather(here))

    def run(self, tokens: Sequence[int]) -> Run:
        return self._summarize(*calibration.record_pass(self._model, tokens))

    def _try(self, plan: Plan) -> Run:
        for site in plan:
            if why := self._barred.get(site):
                name = "the residual stream" if site == STREAM else site
                raise NoHeadroom(f"{name} cannot be rescaled, since {why}")
        self.apply(plan)
        return self.run(self._tokens) if plan else self._unscaled

    def _adopt(self, plan: Plan, trusted: Plan | None = None) -> None:
        if not plan:
            self.apply(plan)
            return
        if trusted is None:
            # An overflowing model is no yardstick, but one more halving must change
            # nothing either.
            overflows = first_bad(self._unscaled.peaks)
            trusted = {site: n + 1 for site, n in plan.items()} if overflows else {}
        expected, found = self._try(trusted), self._try(plan)
        if bad := first_bad(found.peaks):
            raise NoHeadroom(f"{bad} is still not finite")
        if not all(all(ranks) for ranks in gather(_same(expected, found))):
            raise NoHeadroom(
                f"rescaling {', '.join(sorted(plan))} changes the model's results, so "
                "its structure is not one that headroom knows"
            )
        self.highest = max(found.peaks, key=lambda peak: peak.value)

    def _summarize(self, calls: list[Call], hidden_states: Any) -> Run:
        peaks, rows = profile(calls, self.structure, self.plan)
        on_host = None
        if hidden_states is not None:
            on_host = hidden_states.float().cpu()
            if LOGITS not in self._barred:
                peaks.append(head_peak(self._model.top_logit(hidden_states)))
        return Run(merge(gather(peaks)), rows, on_host)


def _same(expected: Run, found: Run) -> bool:
    """By the median token, since rounding can send a few to another expert."""
    errors = (found.rows - expected.rows).abs() / expected.rows.clamp(min=1e-30)
    typical = errors.median(dim=1).values.tolist()
    if expected.hidden_states is not None and found.hidden_states is not None:
        gaps = (found.hidden_states - expected.hidden_states).norm(dim=-1)
        typical.append(float((gaps / expected.hidden_states.norm(dim=-1)).median()))
    return all(error <= _TOLERANCE for error in typical)
