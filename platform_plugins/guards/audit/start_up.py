"""Runs the examination before the engine serves, and refuses one that fails it."""

from __future__ import annotations

import multiprocessing
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from platform_plugins.checks.agreement import COARSEST_LIMIT
from platform_plugins.checks.asks import Check
from platform_plugins.checks.reading import Texts, why_poor
from platform_plugins.guards.audit import DISAGREEMENTS
from platform_plugins.guards.audit.examination import Examination, Outcome
from platform_plugins.guards.audit.poor_reading import explain_poor_reading
from platform_plugins.guards.audit.remedies import Remedy
from platform_plugins.guards.audit.requests import Client
from platform_plugins.guards.audit.restarts import RefusalDetails, Restart
from platform_plugins.guards.audit.scope import finer_setting
from platform_plugins.guards.shared.advice import name_of
from platform_plugins.guards.shared.eviction import use_last_blocks_next
from platform_plugins.guards.shared.startup_errors import StartupError
from platform_plugins.guards.shared.stepping import step_until_idle
from platform_plugins.log import get_logger

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

    from platform_plugins.guards.dispatcher import Dispatcher

logger = get_logger(__name__)

# The time for longer and longer prompts.
SECONDS, _SHARE_OF_STARTUP = 5.0, 0.1
# The first applies once it has a verdict and no doubt, and the second always.
DEADLINE, _LAST_DEADLINE = 20.0, 300.0


@dataclass
class StartUpCheck:
    _guards: Dispatcher
    _engine: EngineCore
    _client: Client
    _examination: Examination
    _texts: Texts
    _remedies: list[Remedy]
    _restart: Restart

    _why_poor: str | None = None

    def run(self) -> None:
        use_last_blocks_next(self._engine.scheduler.kv_cache_manager)
        self._examine()
        if self._why_poor and "audit" in self._guards.parts:
            explain_poor_reading(
                self._why_poor, self._guards, self._engine, self._client, self._remedies
            )

    def _examine(self) -> None:
        examination, client = self._examination, self._client
        started, started_by_clock = time.monotonic(), self._guards.clock.now()

        def is_late() -> bool:
            may_stop = examination.outcome is not None and not examination.is_in_doubt
            spent = self._guards.clock.now() - started_by_clock
            return spent > (DEADLINE if may_stop else _LAST_DEADLINE)

        client.start(self._first_check(), lambda _: None)
        step_until_idle(self._engine, is_late)
        if was_late := client.is_busy:
            client.stop()
            step_until_idle(self._engine, lambda: False)
        if "audit" not in self._guards.parts:  # so its measurements may be wrong
            return
        outcome, seconds = examination.outcome, time.monotonic() - started
        why_stopped = "It ran out of time." if was_late else client.excuse
        if outcome and (outcome.trial.symptom or outcome.is_marginal):
            self._refuse(outcome)
            return
        if outcome is None and self._restart.evidence:
            raise StartupError(f"The audit compares nothing. {why_stopped}")
        if outcome is None:
            logger.warning("The audit compares nothing. %s", why_stopped)
            return
        if outcome.trial.limit > COARSEST_LIMIT:
            self._warn_of_coarse_rounding(outcome.trial.limit)
            return
        logger.info(
            "The audit passes, up to %d tokens, in %.1f s. The largest gap is %.4f "
            "nats a token, and %.2f are allowed.",
            *(outcome.longest, seconds, outcome.trial.gap, outcome.trial.limit),
        )
        if why_stopped:
            logger.warning("The audit leaves out its longer prompts. %s", why_stopped)

    def _warn_of_coarse_rounding(self, limit: float) -> None:
        # With a margin, since errors this large no longer grow with the spacing.
        flag = finer_setting(self._guards.config, times=4 * limit / COARSEST_LIMIT)
        logger.warning(
            "The audit cannot tell right output from wrong: %s is too coarse for this "
            "model, and rounding alone explains a gap of %.2f nats a token.%s",
            name_of(self._guards.config.model_config.dtype),
            limit,
            f" Serve with {flag}." if flag else "",
        )

    def _first_check(self) -> Check[Outcome]:
        started = self._guards.clock.now()
        self._why_poor = yield from why_poor(self._texts, self._examination.max_length)
        if evidence := self._restart.evidence:
            return (yield from self._examination.repeat(evidence))
        spent = self._guards.clock.now() - started
        return (yield from self._examination.run(self._seconds() - spent))

    def _seconds(self) -> float:
        if self._guards.clock.counts_steps:
            return 0  # each rank's process has its own age
        # A forked engine is younger than the start-up that its user has waited for.
        starter = multiprocessing.parent_process()
        age = time.time() - psutil.Process(starter and starter.pid).create_time()
        return min(SECONDS, _SHARE_OF_STARTUP * age)

    def _refuse(self, outcome: Outcome) -> None:
        """Unless the failure is the model's own, which is for preflight to name."""
        trial, fault = outcome.trial, self._client.last_fault
        if not trial.symptom:
            refusal = RefusalDetails(str(outcome), is_marginal=True)
            message = f"Its gap of {trial.gap:.2f} nats a token is much the same."
            raise StartupError(message, refusal.to_json())
        if trial.failure and not fault:  # refused, with no number at fault
            logger.warning("The audit compares nothing. %s", trial)
            return
        found = fault.diagnosis if fault and trial.failure else None
        remedies = [] if outcome.culprit else self._remedies
        if found:
            remedies = [r for r in remedies if found.kernel in r.suspects]
        is_a_kernels = found and str(found.where).startswith("nan") and remedies
        if outcome.fails_always and not is_a_kernels:
            logger.warning("The audit compares nothing: short prompts fail too.")
            return
        cause = explain(outcome, remedies)
        if not self._guards.options.enforcing:
            self._guards.count(DISAGREEMENTS)
            logger.error("The audit would stop here. %s", cause)
            return
        refusal = RefusalDetails(str(outcome), outcome.evidence, tuple(remedies))
        raise StartupError(f"The audit refuses to serve. {cause}", refusal.to_json())


def explain(outcome: Outcome, remedies: list[Remedy]) -> str:
    if outcome.culprit:
        return str(outcome)
    flags = "".join(f"{remedy.flag}, or " for remedy in remedies)
    return f"{outcome} Try {flags}`vllm-platform selftest`."
