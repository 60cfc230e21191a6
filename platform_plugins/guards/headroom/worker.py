"""Headroom in a worker: its plan at load, its widenings, and what they outdate.

Weights enter and leave a worker as the checkpoint has them. The plan is suspended
before anything may change them, and comes back before the next step.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from platform_plugins.guards.base import WorkerPart
from platform_plugins.guards.headroom import RESCALED, calibration, float8_cache
from platform_plugins.guards.headroom.encoders import WidenedEncoderRunner
from platform_plugins.guards.headroom.obstacles import why_encoders_stay, why_skipped
from platform_plugins.guards.headroom.rescaled_model import RescaledModel
from platform_plugins.guards.shared.held_model import HeldModel
from platform_plugins.guards.shared.peaks import Peak
from platform_plugins.guards.shared.ranks import gather
from platform_plugins.guards.shared.sites import Plan, Structure, widest
from platform_plugins.guards.shared.widener import NoHeadroom, Widener
from platform_plugins.log import get_logger
from platform_plugins.mixing import mix_into, unmix
from platform_plugins.refusals import Refusal

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

logger = get_logger(__name__)


class HeadroomWorker(WorkerPart, Widener):
    rescaled: RescaledModel | None = None
    """None where headroom is off, or has nothing to do."""
    planned: Plan = {}
    """At load, even if only observed."""
    _suspended_plan: Plan | None = None
    _cache_scales: float8_cache.Scales = {}
    _scales_are_suspended = False
    _is_changing = False
    """It stays true if an exception cuts a change short."""

    @property
    def has_changed_model(self) -> bool:
        return bool(self.plan or self._cache_scales)

    @property
    def is_model_half_changed(self) -> bool:
        lacks_scales = self._scales_are_suspended and bool(self._cache_scales)
        return self._is_changing or self._suspended_plan is not None or lacks_scales

    @property
    def plan(self) -> Plan:
        return self.rescaled.plan if self.rescaled else {}

    @property
    def structure(self) -> Structure:
        return self.rescaled.structure if self.rescaled else {}

    def loaded(self) -> None:
        self._model = HeldModel.of(self.runner)
        if self._model.dtype == torch.float16:
            self.obstacle = why_skipped(self.config)
            if not self.obstacle:
                self._plan_at_load()
            if not self.obstacle and self._encoder_runner:
                self._watch_encoders()
        if self.config.cache_config.cache_dtype in float8_cache.CACHE_DTYPES:
            self._scale_cache()
        self._model.step_cache.build_for(self._constants())
        self._is_changing = False

    def turn_off(self) -> None:
        """The plan stays in effect, since it changes no result."""
        if self.is_model_half_changed:
            raise Refusal("Headroom has failed while the model is half changed.")
        if self._encoder_runner:
            unmix(self._encoder_runner, WidenedEncoderRunner)
        if self.plan:
            for _ in self.fold_and_recompile():
                pass

    @property
    def _encoder_runner(self) -> Any:
        return getattr(
            getattr(self.runner, "model_state", None), "encoder_runner", None
        )

    def _watch_encoders(self) -> None:
        runner = mix_into(self._encoder_runner, WidenedEncoderRunner)
        runner.held_model = self._model
        runner.count_cure = partial(self.dispatcher.count, RESCALED, "encoder")
        runner.why_not_widened = (
            why_encoders_stay(self.config)
            if self.options.enforcing
            else "the guards only observe"
        )

    def _scale_cache(self) -> None:
        if why := why_skipped(self.config):
            logger.info("Headroom does not check the float8 cache: %s.", why)
            return
        try:
            tokens = self._model.calibration_tokens
            scales = float8_cache.fitted(
                calibration.record_pass(self._model, tokens)[0]
            )
        except Exception:
            logger.exception("Headroom could not check the float8 cache.")
            return
        if scales:
            logger.warning(
                "Headroom %s the float8 cache scales of up to %d, in %d layers.",
                "gives" if self.options.enforcing else "would give",
                max(scales.values()),
                len({layer for layer, _ in scales}),
            )
            self.dispatcher.count(RESCALED, "calibration", len(scales))
        if self.options.enforcing:
            self._cache_scales = scales
            self._is_changing |= bool(scales)
            float8_cache.put(scales)

    def _plan_at_load(self) -> None:
        factors = self.options.headroom_factors
        given = {site: factor.bit_length() - 1 for site, factor in factors.items()}
        started = time.monotonic()
        try:
            rescaled = self.rescaled = self.new_rescaled_model()
            rescaled.calibrate(given)
        except NoHeadroom as why:
            self.obstacle = str(why)
            logger.warning("Headroom leaves the model as it is: %s.", why)
        except Exception as error:
            if given:
                raise
            self.rescaled, self.obstacle = None, f"its calibration failed ({error})"
            logger.exception("Headroom leaves the model as it is: %s.", self.obstacle)
        else:
            self._is_changing = bool(rescaled.plan)
            self._keep(rescaled, time.monotonic() - started)
        if not self.options.enforcing:
            self.rescaled = None

    def new_rescaled_model(self) -> RescaledModel:
        return RescaledModel(self._model, self._model.calibration_tokens, self.config)

    def widen(self, bad: Peak) -> bool:
        if (rescaled := self.rescaled) is None:
            raise NoHeadroom(self.obstacle or "only float16 needs it")
        try:
            rescaled.widen(bad)
        except NoHeadroom:
            raise
        except Exception as error:
            logger.exception(
                "Headroom could not check a wider plan, and keeps the old."
            )
            raise NoHeadroom("its check of a wider plan failed to run") from error
        with self._changing():
            self._model.step_cache.invalidate(self._constants())
        self.dispatcher.count(RESCALED, "request")
        logger.warning("Headroom is widened. %s", _as_flag(rescaled.plan))
        return rescaled.moves_cache(bad.site or "")

    @torch.inference_mode()
    def narrow(self, widenings: Plan) -> bool:
        rescaled, plan = self.rescaled, widest(self.planned, widenings)
        assert rescaled is not None
        before = rescaled.plan if self._suspended_plan is None else self._suspended_plan
        if self._suspended_plan is None:
            with self._changing():
                rescaled.apply(plan)
                self._model.step_cache.invalidate(self._constants())
        else:
            self._suspended_plan = plan
        logger.warning(
            "Headroom undoes a widening that cured nothing. %s", _as_flag(plan)
        )
        changed = [site for site in sorted(before) if before[site] != plan.get(site)]
        return any(map(rescaled.moves_cache, changed))

    @torch.inference_mode()
    def fold_and_recompile(self) -> Iterator[None]:
        if self.rescaled is None:
            return
        with self._changing():
            if self._suspended_plan is not None:
                self.rescaled.apply(self._suspended_plan)
                self._suspended_plan = None
            self.rescaled.fold()
            self._model.step_cache.invalidate(self._constants())
        yield from self._model.step_cache.recapture()

    @torch.inference_mode()
    def before_weights_change(self) -> None:
        self._scales_are_suspended = True  # a reload sets them to 1.0 again
        if self.rescaled is not None and self.rescaled.plan:
            with self._changing():
                self._suspended_plan = self.rescaled.restore()

    def before_step(self, step: SchedulerOutput) -> None:
        if self._scales_are_suspended and step.total_num_scheduled_tokens:
            float8_cache.put(self._cache_scales)
            self._scales_are_suspended = False
        if self._suspended_plan is not None and step.total_num_scheduled_tokens:
            for _ in self.fold_and_recompile():
                pass

    def before_saving(self) -> None:
        if self.plan:
            raise Refusal(
                "Headroom has rescaled this model's weights, which would be wrong "
                "anywhere else. Save it from a server with --no-headroom."
            )

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self._is_changing = True
        yield
        self._is_changing = False

    def _keep(self, rescaled: RescaledModel, seconds: float) -> None:
        self.planned = rescaled.plan
        self.dispatcher.count(RESCALED, "calibration", len(rescaled.plan))
        if not rescaled.plan:
            logger.info("Headroom finds room to spare, in %.1f s.", seconds)
            return
        assert rescaled.highest is not None
        logger.warning(
            "Headroom %s the model, whose values reach %.3g in %s. %s",
            "rescales" if self.options.enforcing else "would rescale",
            rescaled.highest.value,
            rescaled.highest,
            _as_flag(rescaled.plan),
        )
        if self.options.enforcing:
            rescaled.fold()
        else:
            rescaled.apply({})

    def _constants(self) -> object:
        """What compiled code holds of the plan, on every rank."""
        constants = self.rescaled.constants if self.rescaled else []
        return gather([(i, x) for i, x in enumerate(constants) if x])


def _as_flag(plan: Plan) -> str:
    factors = json.dumps({site: 2**shift for site, shift in sorted(plan.items())})
    return f"Replicas agree with: --headroom-factors '{factors}'"
