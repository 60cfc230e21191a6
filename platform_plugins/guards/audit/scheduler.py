"""Examines the engine before it serves, and a sample of its answers afterwards."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet

from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.request import Request

from platform_plugins.checks.agreement import ADDED, Standard, Trial
from platform_plugins.checks.asks import Score, Tokens
from platform_plugins.checks.reading import Texts
from platform_plugins.guards.audit import AUDITED, DISAGREEMENTS, sampling
from platform_plugins.guards.audit.examination import Examination, Feature, Outcome
from platform_plugins.guards.audit.remedies import Remedy
from platform_plugins.guards.audit.requests import (
    AuditRequest,
    Client,
    make_room_for_clients,
)
from platform_plugins.guards.audit.restarts import Restart
from platform_plugins.guards.audit.start_up import SECONDS, StartUpCheck, explain
from platform_plugins.guards.audit.watch import Watch
from platform_plugins.guards.base import Messages, SchedulerPart
from platform_plugins.guards.shared.eviction import evict_cached, use_last_blocks_next
from platform_plugins.guards.shared.fault import OwnRequest
from platform_plugins.guards.shared.startup_errors import StartupError
from platform_plugins.guards.shared.stepping import step_until_idle, wake_after
from platform_plugins.log import get_logger

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

    from platform_plugins.guards.dispatcher import Dispatcher

logger = get_logger(__name__)

_SECONDS_BETWEEN_EXAMINATIONS = 30.0
# One comparison fails a client's request, so it needs a wider margin than a trial.
_LEAST_FLOOR_FOR_A_REQUEST = 0.5


@dataclass(frozen=True)
class Uncompiled:
    """An order for one step, in which these requests' roundings are perturbed too."""

    perturbed: frozenset[str]


class Describe:
    """An order, which `Description` answers."""


@dataclass(frozen=True)
class Description:
    words: Tokens
    texts: Texts
    standard: Standard
    longest: int
    is_batch_dependent: bool
    """Whether a long request changes what its neighbours compute."""
    why_unwatched: str | None
    has_step_cache: bool
    remedies: list[Remedy]


class AuditScheduler(SchedulerPart):
    _engine: EngineCore
    _description: Description
    _examination: Examination

    def __init__(self, dispatcher: Dispatcher, scheduler: Scheduler) -> None:
        super().__init__(dispatcher, scheduler)
        make_room_for_clients(scheduler)
        self._client = Client(scheduler)
        self._watch: Watch | None = None
        self._now = dispatcher.clock.now
        self._allowance = sampling.Allowance(self.options.audit_share)
        self._preference = sampling.PreferenceForHits()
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
        self.scheduler.audit_hasher = engine.request_block_hasher
        step_until_idle(engine, lambda: False)
        if self._is_off:  # the workers have said so
            return
        if not self._restart.is_excused:
            StartUpCheck(
                self.dispatcher,
                engine,
                self._client,
                self._examination,
                self._description.texts,
                self._description.remedies,
                self._restart,
            ).run()
        if self._is_off:
            return
        if self._description.is_batch_dependent:
            logger.info(
                "The audit samples no requests: past %d tokens, Transformers chooses "
                "this model's RoPE frequencies by the longest request in each step.",
                self._description.longest,
            )
        self._start_watching()
        self._is_serving = True

    def _start_watching(self) -> None:
        if not self.options.watches_requests or self._restart.is_excused:
            return
        why = self._description.why_unwatched
        if "sentinel" in self.dispatcher.off:
            why = "that needs the sentinel"
        if why and self.options.audit_every_reply:
            raise StartupError(f"--audit-every-reply cannot apply: {why}.")
        if why:
            logger.warning("The audit does not watch each request: %s.", why)
            return
        outcome = self._examination.outcome
        floor = max(
            _LEAST_FLOOR_FOR_A_REQUEST,
            2 * self._description.standard.floor,
            outcome.trial.limit if outcome and not outcome.trial.symptom else 0,
        )
        longest = self._description.longest
        self._watch = Watch(self.scheduler, floor, longest, self._suspect_the_engine)

    def request_added(self, request: Request) -> None:
        if self._watch:
            self._watch.request_added(request)

    def take_readings(self, flags: dict[str, int]) -> None:
        if self._watch:
            self._watch.take_readings(flags)

    def before_own_step(self) -> None:
        if self._watch:
            self._watch.pause_suspects()

    def before_worker_call(self, method: object) -> None:
        """It may change the weights, which a trainer does with no pause."""
        self._client.stop()
        if method == "record_layers":
            use_last_blocks_next(self.scheduler.kv_cache_manager)
        self._outdated.update(self.scheduler.requests.values())
        if self._watch:
            self._watch.forget_all()

    def take_own_outputs(self, outputs: EngineCoreOutputs) -> None:
        for client in list(self.scheduler.audit_clients):
            client.take(outputs)

    def turn_off(self) -> None:
        self._client.stop()
        if self._watch:
            self._watch.forget_all()

    def wants_report(self) -> bool:
        if not (self._is_condemned or self.scheduler.audit_clients):
            return self._wants_report
        return self._wants_report or self._is_due_again() or self._is_stuck()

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
        if self._watch and self._is_stuck():
            self._watch.forget_all()

    def runs_uncompiled(self) -> bool:
        if not self.scheduler.audit_clients:
            return False
        return any(map(self._needs_plain_step, self._own_requests()))

    def add_orders(self, step: SchedulerOutput, orders: Messages) -> None:
        if not self.scheduler.audit_clients:
            self._allowance.book(step.total_num_scheduled_tokens, 0)
            return
        scheduled = step.num_scheduled_tokens
        ours = [r for r in self._own_requests() if r.request_id in scheduled]
        if self._is_serving:
            tokens = sum(scheduled[request.request_id] for request in ours)
            sampled = sum(scheduled.get(name, 0) for name in self._client.requests)
            self._allowance.book(step.total_num_scheduled_tokens - tokens, sampled)
        if any(map(self._needs_plain_step, ours)):
            perturbed = [
                request.request_id for request in ours if _is_perturbed(request)
            ]
            orders.put(Uncompiled(frozenset(perturbed)))

    def request_finished(self, request: Request) -> None:
        if isinstance(request, OwnRequest):
            return
        if self._watch:
            self._watch.request_finished(request)
        if not self._is_free() or self._is_condemned or request in self._outdated:
            return
        prefills = 1 if self.config.cache_config.enable_prefix_caching else 2
        if (
            sampling.is_plain_text(request)
            and not self._description.is_batch_dependent
            and self._has_room(request.num_tokens + ADDED)
            and self._preference.accepts(self._has_hit_a_cache(request))
            and self._allowance.affords(prefills * request.num_tokens + ADDED)
        ):
            check = sampling.rescore(request, self._examination.standard)
            self._client.start(check, partial(self._judge, request), is_sample=True)

    def _has_hit_a_cache(self, request: Request) -> bool:
        return self._watch is not None and self._watch.has_hit_a_cache(request)

    def _own_requests(self) -> list[AuditRequest]:
        clients = self.scheduler.audit_clients
        return [request for client in clients for request in client.requests.values()]

    def _is_stuck(self) -> bool:
        """A paused engine starts no request, and may wait for a suspect to end."""
        is_verifying = self._watch is not None and bool(self._watch.verifying)
        return is_verifying and self.scheduler.is_on_hold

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
        self._suspect_the_engine()

    def _suspect_the_engine(self) -> None:
        if self._client.is_busy and not self._client.is_sample:
            return  # the start-up check is running
        if self._now() >= self._examine_after and not self.scheduler.is_on_hold:
            self._client.stop()
            self._examine_again()

    def _examine_again(self) -> None:
        self._client.start(self._examination.run(SECONDS), self._conclude)

    def _conclude(self, outcome: Outcome | None) -> None:
        cause = None
        if outcome is None:
            logger.warning("The audit compares nothing. %s", self._client.excuse)
        elif outcome.trial.symptom:
            cause = explain(outcome, self._description.remedies)
            self._examine_after = self._now() + _SECONDS_BETWEEN_EXAMINATIONS
            wake_after(self._engine, _SECONDS_BETWEEN_EXAMINATIONS)
            logger.error("The audit's start-up check now fails. %s", cause)
        else:
            logger.warning("The audit's start-up check passes.")
        if self._enforcing:
            self._is_condemned = bool(cause)
            verdict = f"The audit finds the model's output wrong. {cause}"
            self.scheduler.condemn("audit", cause and verdict)


def _is_perturbed(request: AuditRequest) -> bool:
    return isinstance(request.ask, Score) and request.ask.perturbed
