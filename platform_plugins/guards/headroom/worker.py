"""Headroom in a worker: its plan at load, its widenings, and what they outdate.

Weights enter and leave a worker as the checkpoint has them. Headroom is lifted before
anything may change them, and comes back before the next step.
"""

import json
import time
from collections.abc import Iterator
from typing import Any

import torch

from platform_plugins.guards.base import WorkerPart
from platform_plugins.guards.headroom import RESCALED, calibration, float8_cache
from platform_plugins.guards.headroom.keeper import Headroom
from platform_plugins.guards.headroom.obstacles import why_skipped
from platform_plugins.guards.headroom.peaks import Peak
from platform_plugins.guards.headroom.planning import NoHeadroom
from platform_plugins.guards.headroom.structure import Plan, widest
from platform_plugins.guards.held_model import HeldModel, gather
from platform_plugins.log import get_logger

logger = get_logger(__name__)


class HeadroomWorker(WorkerPart):
    keeper: Headroom | None = None
    """None where headroom is off, or has nothing to do."""
    planned: Plan = {}
    """At load, even if only observed."""
    _lifted: Plan | None = None
    _cache_scales: float8_cache.Scales = {}
    _scales_are_lifted = False

    def loaded(self) -> None:
        self._model = HeldModel.of(self.owner)
        if self._model.dtype == torch.float16:
            self.obstacle = why_skipped(self.config)
            if not self.obstacle:
                self._plan_at_load()
        if self.config.cache_config.cache_dtype in float8_cache.CACHE_DTYPES:
            self._scale_cache()
        self._model.step_cache.build_for(self._constants())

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
            self.team.count(RESCALED, "calibration", len(scales))
        if self.options.enforcing:
            self._cache_scales = scales
            float8_cache.put(scales)

    def _plan_at_load(self) -> None:
        factors = self.options.headroom_factors
        given = {site: factor.bit_length() - 1 for site, factor in factors.items()}
        started = time.monotonic()
        try:
            keeper = self.keeper = self.new_keeper()
            keeper.calibrate(given)
        except NoHeadroom as why:
            self.obstacle = str(why)
            logger.warning("Headroom leaves the model as it is: %s.", why)
        except Exception as error:
            if given:
                raise
            self.keeper, self.obstacle = None, f"its calibration failed ({error})"
            logger.exception("Headroom leaves the model as it is: %s.", self.obstacle)
        else:
            self._keep(keeper, time.monotonic() - started)
        if not self.options.enforcing:
            self.keeper = None

    def new_keeper(self) -> Headroom:
        return Headroom(self._model, self._model.calibration_tokens, self.config)

    def widen(self, bad: Peak) -> bool:
        """Returns whether cached keys and values are outdated. Raises `NoHeadroom`."""
        if (keeper := self.keeper) is None:
            raise NoHeadroom(self.obstacle or "only float16 needs it")
        try:
            keeper.widen(bad)
        except NoHeadroom:
            raise
        except Exception as error:
            logger.exception(
                "Headroom could not check a wider plan, and keeps the old."
            )
            raise NoHeadroom("its check of a wider plan failed to run") from error
        self._model.step_cache.invalidate(self._constants())
        self.team.count(RESCALED, "request")
        logger.warning("Headroom is widened. %s", _as_flag(keeper.plan))
        return keeper.moves_cache(bad.site or "")

    @torch.inference_mode()
    def narrow(self, widenings: Plan) -> bool:
        """Undoes all others. Returns whether cached keys and values are outdated."""
        keeper, plan = self.keeper, widest(self.planned, widenings)
        assert keeper is not None
        before = keeper.plan if self._lifted is None else self._lifted
        if self._lifted is None:
            keeper.apply(plan)
            self._model.step_cache.invalidate(self._constants())
        else:
            self._lifted = plan
        logger.warning(
            "Headroom undoes a widening that cured nothing. %s", _as_flag(plan)
        )
        changed = [site for site in sorted(before) if before[site] != plan.get(site)]
        return any(map(keeper.moves_cache, changed))

    @torch.inference_mode()
    def settle(self) -> Iterator[None]:
        """Folds the plan into the weights, and gets the model's speed back."""
        if self.keeper is None:
            return
        if self._lifted is not None:
            self.keeper.apply(self._lifted)
            self._lifted = None
        self.keeper.fold()
        self._model.step_cache.invalidate(self._constants())
        yield from self._model.step_cache.recapture()

    @torch.inference_mode()
    def before_weights_change(self) -> None:
        self._scales_are_lifted = True  # a reload sets them to 1.0 again
        if self.keeper is not None and self.keeper.plan:
            self._lifted = self.keeper.restore()

    def before_step(self, step: Any) -> None:
        if self._scales_are_lifted and step.total_num_scheduled_tokens:
            float8_cache.put(self._cache_scales)
            self._scales_are_lifted = False
        if self._lifted is not None and step.total_num_scheduled_tokens:
            for _ in self.settle():
                pass

    def before_saving(self) -> None:
        if self.keeper is not None and self.keeper.plan:
            raise RuntimeError(
                "Headroom has rescaled this model's weights, which would be wrong "
                "anywhere else. Save it from a server with --no-headroom."
            )

    def _keep(self, keeper: Headroom, seconds: float) -> None:
        self.planned = keeper.plan
        self.team.count(RESCALED, "calibration", len(keeper.plan))
        if not keeper.plan:
            logger.info("Headroom finds room to spare, in %.1f s.", seconds)
            return
        assert keeper.highest is not None
        logger.warning(
            "Headroom %s the model, whose values reach %.3g in %s. %s",
            "rescales" if self.options.enforcing else "would rescale",
            keeper.highest.value,
            keeper.highest,
            _as_flag(keeper.plan),
        )
        keeper.fold() if self.options.enforcing else keeper.apply({})

    def _constants(self) -> object:
        """What compiled code holds of the plan, on every rank."""
        baked = self.keeper.baked if self.keeper else []
        return gather([(i, x) for i, x in enumerate(baked) if x])


def _as_flag(plan: Plan) -> str:
    factors = json.dumps({site: 2**shift for site, shift in sorted(plan.items())})
    return f"Replicas agree with: --headroom-factors '{factors}'"
