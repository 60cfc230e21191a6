"""Examines the engine before it serves, and a sample of its answers afterwards."""

from __future__ import annotations

import multiprocessing
import time
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet

import psutil
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.request import Request

from platform_plugins.checks.agreement import ADDED, Standard, Trial
from platform_plugins.checks.asks import Check, Score, Tokens
from platform_plugins.guards.audit import AUDITED, DISAGREEMENTS, sampling
from platform_plugins.guards.audit.examination import Examination, Feature, Outcome
from platform_plugins.guards.audit.remedies import Remedy
from platform_plugins.guards.audit.requests import AuditRequest, Client
from platform_plugins.guards.audit.restarts import RefusalDetails, Restart
from platform_plugins.guards.audit.scope import finer_setting
from platform_plugins.guards.base import Messages, SchedulerPart
from platform_plugins.guards.shared.advice import name_of
from platform_plugins.guards.shared.eviction import evict_cached
from platform_plugins.guards.shared.fault import OwnRequest
from platform_plugins.guards.shared.startup_errors import StartupError
from platform_plugins.guards.shared.stepping import (
    step_until_idle,
    wake_after,
)
from platform_plugins.log import get_logger

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

    from platform_plugins.guards.dispatcher import Dispatcher

logger = get_logger(__name__)

# The time for longer and longer prompts.
_SECONDS, _SHARE_OF_STARTUP = 5.0, 0.1
# The first applies once it has a verdict and no doubt, and the second always.
DEADLINE, _LAST_DEADLINE = 20.0, 300.0
_SECONDS_BETWEEN_EXAMINATIONS = 30.0
# Word salad has a gap of 3 nats a token and more, which a limit past this may hide.
_COARSEST_LIMIT = 2.0


@dataclass(frozen=True)
class Uncompiled:
    """An order for one step, in which these requests' roundings are perturbed too."""

    perturbed: frozenset[str]


class Describe:
    """An order, which `Description` answers."""


@dataclass(frozen=True)
class Description:
    words: Tokens
    standard: Standard
    longest: int
    is_batch_dependent: bool
    """Whether a long request changes what its neighbours compute."""
    has_step_cache: bool
    remedies: list[Remedy]


class AuditScheduler(SchedulerPart):
    _engine: EngineCore
    _description: Description
    _examination: Examination

    def __init__(self, dispatcher: Dispatcher, scheduler: Scheduler) -> None:
        super().__init__(dispatcher, scheduler)
        self._client = Client(scheduler)
        self._now = dispatcher.clock.now
        self._allowance = sampling.Allowance(self.options.audit_share)
        self._restart = Restart.of(self.config)
        self._enforcing = self.options.enforcing and not self._restart.is_excused
        self._wants_report = False
        self._is_serving = False
        self._is_condemned = False
        """Its start-up check fails now, so it answers 503."""
        self._outdated: WeakSet[Request] = WeakSet()
        self._examine_after = 0.0

    def before_serving(self, engine: EngineCore) -> None:
        if self.config.model_config.runner_type != "generate":
            return
        self._engine, self._wants_report = engine, True
        self._client.hasher = engine.request_block_hasher
        step_until_idle(engine, lambda: False)
        if self._is_off:  # the workers have said so
            return
        if not self._restart.is_excused:
            self._examine_first()
        if self._description.is_batch_dependent:
            logger.info(
                "The audit samples no requests: past %d tokens, Transformers chooses "
                "this model's RoPE frequencies by the longest request in each step.",
                self._description.longest,
            )
        self._is_serving = True

    def before_worker_call(self, method: object) -> None:
        """It may change the weights, which a trainer does with no pause."""
        self._client.stop()
        self._outdated.update(self.scheduler.requests.values())

    def take_own_outputs(self, outputs: EngineCoreOutputs) -> None:
        self._client.take(outputs)

    def turn_off(self) -> None:
        self._client.stop()

    def wants_report(self) -> bool:
        return self._wants_report or self._is_due_again()

    def add_report_orders(self, orders: Messages) -> None:
        self._wants_report = False
        if not hasattr(self, "_examination"):
            orders.put(Describe())

    def take_report(self, orders: Messages, findings: Messages) -> None:
        if found := findings.read(Description):
            used = {
                Feature.CACHE: self.config.cache_config.enable_prefix_caching,
                Feature.DRAFTS: self.config.speculative_config,
                Feature.GRAPHS: found.has_step_cache,
            }
            self._description = found
            self._examination = Examination(
                found.words,
                found.standard,
                self.scheduler.block_size,
                found.longest,
                tuple(feature for feature in Feature if used[feature]),
                partial(setattr, self._client, "without"),
                self._now,
            )
        if self._is_due_again():
            self._examine_again()

    def runs_uncompiled(self) -> bool:
        return any(map(self._needs_plain_step, self._client.requests.values()))

    def add_orders(self, step: SchedulerOutput, orders: Messages) -> None:
        scheduled = step.num_scheduled_tokens
        ours = [r for name, r in self._client.requests.items() if name in scheduled]
        tokens = sum(scheduled[request.request_id] for request in ours)
        if self._is_serving:
            self._allowance.book(step.total_num_scheduled_tokens - tokens, tokens)
        if any(map(self._needs_plain_step, ours)):
            perturbed = [
                request.request_id for request in ours if _is_perturbed(request)
            ]
            orders.put(Uncompiled(frozenset(perturbed)))

    def request_finished(self, request: Request) -> None:
        if not self._is_free() or self._is_condemned:
            return
        if isinstance(request, OwnRequest) or request in self._outdated:
            return
        prefills = 1 if self.config.cache_config.enable_prefix_caching else 2
        if (
            sampling.is_plain_text(request)
            and not self._description.is_batch_dependent
            and self._has_room(request.num_tokens + ADDED)
            and self._allowance.affords(prefills * request.num_tokens + ADDED)
        ):
            check = sampling.rescore(request, self._examination.standard)
            self._client.start(check, partial(self._judge, request), is_sample=True)

    def _needs_plain_step(self, request: AuditRequest) -> bool:
        return _is_perturbed(request) or self._client.without is Feature.GRAPHS

    @property
    def _is_off(self) -> bool:
        return self not in self.dispatcher.parts.values()

    def _is_free(self) -> bool:
        is_held = self.scheduler.is_on_hold or self._client.is_busy
        return self._is_serving and not is_held

    def _is_due_again(self) -> bool:
        is_due = self._is_condemned and self._now() >= self._examine_after
        return is_due and self._is_free()

    def _has_room(self, tokens: int) -> bool:
        running, waiting = self.scheduler.get_request_counts()
        if waiting or running > self.config.scheduler_config.max_num_seqs:
            return False
        cache = self.scheduler.kv_cache_manager
        blocks = cache.num_kv_cache_groups * tokens // self.scheduler.block_size
        free = cache.block_pool.get_num_free_blocks()
        return tokens <= self._examination.max_length and 2 * blocks < free

    def _judge(self, request: Request, trial: Trial | None) -> None:
        if trial is None or trial.failure:
            # Its client never asked for those tokens, and the sentinel would stop them.
            logger.debug("The audit's own tokens failed: nothing is compared.")
            return
        self.dispatcher.count(AUDITED)
        self._wants_report = True  # or an idle engine would keep the counts
        logger.debug("Audited: gap %.5f, limit %.3f.", trial.gap, trial.limit)
        if not trial.symptom:
            return
        self.dispatcher.count(DISAGREEMENTS)
        # %r, because a client can choose part of its request id.
        logger.error("The audit faults request %r. %s", request.request_id, trial)
        if self._enforcing:
            evict_cached(self.scheduler.kv_cache_manager, request.block_hashes)
        if self._now() >= self._examine_after:
            self._examine_again()

    def _examine_again(self) -> None:
        self._client.start(self._examination.run(_SECONDS), self._conclude)

    def _conclude(self, outcome: Outcome | None) -> None:
        cause = None
        if outcome is None:
            logger.warning("The audit compares nothing. %s", self._client.excuse)
        elif outcome.trial.symptom:
            cause = self._explain(outcome, self._description.remedies)
            self._examine_after = self._now() + _SECONDS_BETWEEN_EXAMINATIONS
            wake_after(self._engine, _SECONDS_BETWEEN_EXAMINATIONS)
            logger.error("The audit's start-up check now fails. %s", cause)
        else:
            logger.warning("The audit's start-up check passes.")
        if self._enforcing:
            self._is_condemned = bool(cause)
            verdict = f"The audit finds the model's output wrong. {cause}"
            self.scheduler.condemn("audit", cause and verdict)

    def _examine_first(self) -> None:
        examination, client = self._examination, self._client
        started, started_by_clock = time.monotonic(), self._now()

        def is_late() -> bool:
            may_stop = examination.outcome is not None and not examination.is_in_doubt
            spent = self._now() - started_by_clock
            return spent > (DEADLINE if may_stop else _LAST_DEADLINE)

        client.start(self._first_check(), lambda _: None)
        step_until_idle(self._engine, is_late)
        if was_late := client.is_busy:
            client.stop()
            step_until_idle(self._engine, lambda: False)
        if self._is_off:  # so its measurements may be wrong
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
        if outcome.trial.limit > _COARSEST_LIMIT:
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
        flag = finer_setting(self.config, times=4 * limit / _COARSEST_LIMIT)
        logger.warning(
            "The audit cannot tell right output from wrong: %s is too coarse for this "
            "model, and rounding alone explains a gap of %.2f nats a token.%s",
            name_of(self.config.model_config.dtype),
            limit,
            f" Serve with {flag}." if flag else "",
        )

    def _first_check(self) -> Check[Outcome]:
        if evidence := self._restart.evidence:
            return self._examination.repeat(evidence)
        if self.dispatcher.clock.counts_steps:
            return self._examination.run(0)  # each rank's process has its own age
        # A forked engine is younger than the start-up that its user has waited for.
        starter = multiprocessing.parent_process()
        age = time.time() - psutil.Process(starter and starter.pid).create_time()
        return self._examination.run(min(_SECONDS, _SHARE_OF_STARTUP * age))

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
        remedies = [] if outcome.culprit else self._description.remedies
        if found:
            remedies = [r for r in remedies if found.kernel in r.suspects]
        is_a_kernels = found and str(found.where).startswith("nan") and remedies
        if outcome.fails_always and not is_a_kernels:
            logger.warning("The audit compares nothing: short prompts fail too.")
            return
        cause = self._explain(outcome, remedies)
        if not self._enforcing:
            self.dispatcher.count(DISAGREEMENTS)
            logger.error("The audit would stop here. %s", cause)
            return
        refusal = RefusalDetails(str(outcome), outcome.evidence, tuple(remedies))
        raise StartupError(f"The audit refuses to serve. {cause}", refusal.to_json())

    def _explain(self, outcome: Outcome, remedies: list[Remedy]) -> str:
        if outcome.culprit:
            return str(outcome)
        flags = "".join(f"{remedy.flag}, or " for remedy in remedies)
        return f"{outcome} Try {flags}`vllm-platform selftest`."


def _is_perturbed(request: AuditRequest) -> bool:
    return isinstance(request.ask, Score) and request.ask.perturbed
