"""Examines the engine before it serves, and a sample of its answers afterwards."""

import multiprocessing
import time
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any

import psutil
import torch
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import EngineCoreOutput, core
from vllm.v1.request import Request

from platform_plugins.checks.agreement import ADDED, Standard, Trial
from platform_plugins.checks.asks import Score, Tokens
from platform_plugins.guards.audit import AUDITED, DISAGREEMENTS, sampling
from platform_plugins.guards.audit.examination import (
    Examination,
    Feature,
    Outcome,
    longest_request,
)
from platform_plugins.guards.audit.remedies import Remedy, has_narrow_cache
from platform_plugins.guards.audit.requests import AuditRequest, Client
from platform_plugins.guards.base import NOTICE, Mail, SchedulerPart
from platform_plugins.guards.last_words import StartupError, keeping_last_words
from platform_plugins.guards.sentinel.eviction import evict_cached
from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, patch, replaced

logger = get_logger(__name__)

_SECONDS, _SHARE_OF_STARTUP = 5.0, 0.1
_SECONDS_BETWEEN_EXAMINATIONS = 30.0


@dataclass(frozen=True)
class Uncompiled:
    """An order for one step, in which these requests' roundings are shaken too."""

    shaken: frozenset[str]


class Describe:
    """An order, which `Description` answers."""


@dataclass(frozen=True)
class Description:
    words: Tokens
    has_step_cache: bool
    remedies: list[Remedy]


class AuditScheduler(SchedulerPart):
    _examination: Examination
    _remedies: list[Remedy]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._client = Client(self.owner)
        self._allowance = sampling.Allowance(self.options.audit_share)
        self._wants_report = self._is_serving = self._is_condemned = False
        self._examine_after = 0.0
        _call_before_serving()

    def before_serving(self, engine: Any) -> None:
        if self.config.model_config.runner_type != "generate":
            return
        self._wants_report = True
        _drain(engine)
        if "audit" not in self.team.parts:  # the workers have said so
            return
        self._client.hasher, started = engine.request_block_hasher, time.monotonic()
        # A forked engine is younger than the start-up that its user has waited for.
        starter = multiprocessing.parent_process()
        age = time.time() - psutil.Process(starter and starter.pid).create_time()
        check = self._examination.run(min(_SECONDS, _SHARE_OF_STARTUP * age))
        outcomes: list[Outcome] = []
        with replaced(self.team, "counts", self.team.counts.copy()):
            self._client.start(check, outcomes.append)
            _drain(engine)
        # The counts so far need a step whose output reaches the front end.
        self._wants_report = self._is_serving = True
        self._conclude(outcomes[0], time.monotonic() - started)

    def wants_report(self) -> bool:
        return self._wants_report

    def ask(self, orders: Mail) -> None:
        self._wants_report = False
        if not hasattr(self, "_examination"):
            orders.put(Describe())

    def take_report(self, orders: Mail, findings: Mail) -> None:
        if found := findings.read(Description):
            used = {
                Feature.CACHE: self.config.cache_config.enable_prefix_caching,
                Feature.DRAFTS: self.config.speculative_config,
                Feature.GRAPHS: found.has_step_cache,
            }
            self._remedies = found.remedies
            self._examination = Examination(
                found.words,
                _standard(self.config),
                self.owner.block_size,
                longest_request(self.config),
                tuple(feature for feature in Feature if used[feature]),
                partial(setattr, self._client, "without"),
            )

    def order(self, step: Any, orders: Mail) -> None:
        scheduled, client = step.num_scheduled_tokens, self._client
        ours = [r for name, r in client.requests.items() if name in scheduled]
        tokens = sum(scheduled[request.request_id] for request in ours)
        if self._is_serving:
            self._allowance.book(step.total_num_scheduled_tokens - tokens, tokens)
        shaken = [
            r.request_id for r in ours if isinstance(r.ask, Score) and r.ask.shaken
        ]
        if shaken or (ours and client.without is Feature.GRAPHS):
            orders.put(Uncompiled(frozenset(shaken)))

    def finished(self, request: Request) -> None:
        client = self._client
        if not self._is_serving or client.is_busy or isinstance(request, AuditRequest):
            return
        if self._is_condemned:
            return self._examine_again()
        prefills = 1 if self.config.cache_config.enable_prefix_caching else 2
        if (
            sampling.is_plain_text(request)
            and self._has_room(request.num_tokens + ADDED)
            and self._allowance.affords(prefills * request.num_tokens + ADDED)
        ):
            # Its own drafts would count in vLLM's rate of acceptance.
            check = sampling.rescore(request, self._examination.standard)
            client.start(check, partial(self._judge, request), drafts=False)

    def _has_room(self, tokens: int) -> bool:
        owner, most = self.owner, self.config.scheduler_config.max_num_seqs
        running, waiting = owner.get_request_counts()
        is_open = owner.pause_state == PauseState.UNPAUSED and running <= most
        blocks = owner.kv_cache_manager.num_kv_cache_groups * tokens // owner.block_size
        free = owner.kv_cache_manager.block_pool.get_num_free_blocks()
        fits = tokens <= self._examination.max_length and 2 * blocks < free
        return is_open and fits and not waiting

    def _judge(self, request: Request, trial: Trial) -> None:
        self.team.count(AUDITED)
        self._wants_report = True  # or an idle engine would keep the counts
        logger.debug("Audited: gap %.5f, limit %.3f.", trial.gap, trial.limit)
        if not trial.symptom:
            return
        self.team.count(DISAGREEMENTS)
        # %r, because a client can choose part of its request id.
        logger.error("The audit faults request %r. %s", request.request_id, trial)
        if self.options.enforcing:
            evict_cached(self.owner.kv_cache_manager, request.block_hashes)
        self._examine_again()

    def _examine_again(self) -> None:
        if time.monotonic() >= self._examine_after:
            self._client.start(self._examination.run(_SECONDS), self._tell_front_ends)

    def _tell_front_ends(self, outcome: Outcome) -> None:
        cause = self._explain(outcome) if outcome.trial.symptom else None
        if cause:
            self._examine_after = time.monotonic() + _SECONDS_BETWEEN_EXAMINATIONS
            logger.error("The audit's start-up check now fails. %s", cause)
        else:
            logger.warning("The audit's start-up check passes.")
        if self.options.enforcing:
            self._is_condemned = bool(cause)
            self._client.notices.append(EngineCoreOutput(NOTICE, [], stop_reason=cause))

    def _conclude(self, outcome: Outcome, seconds: float) -> None:
        trial, fault = outcome.trial, self._client.last_fault
        if not trial.symptom:
            return logger.info(
                "The audit passes, up to %d tokens, in %.1f s. The largest gap is %.4f "
                "nats a token, and %.2f are allowed.",
                *(outcome.longest, seconds, trial.gap, trial.limit),
            )
        if trial.failure and not fault:  # refused, with no number at fault
            return logger.warning("The audit compares nothing. %s", trial)
        found = fault.diagnosis if fault and trial.failure else None
        if outcome.culprit:
            self._remedies = []
        elif found:
            self._remedies = [r for r in self._remedies if found.kernel in r.suspects]
        is_a_kernels = found and str(found.where).startswith("nan") and self._remedies
        if outcome.fails_always and not is_a_kernels:
            return logger.warning("The audit compares nothing: short prompts fail too.")
        if not self.options.enforcing:
            self.team.count(DISAGREEMENTS)
            return logger.error("The audit would stop here. %s", self._explain(outcome))
        raise StartupError(
            f"The audit refuses to serve. {self._explain(outcome)}",
            details=[str(outcome), *map(asdict, self._remedies)],
        )

    def _explain(self, outcome: Outcome) -> str:
        if outcome.culprit:
            return str(outcome)
        flags = "".join(f"{remedy.flag}, or " for remedy in self._remedies)
        return f"{outcome} Try {flags}`vllm-platform selftest`."


def _standard(config: Any) -> Standard:
    speculation, model = config.speculative_config, config.model_config
    is_lossy = speculation and speculation.rejection_sample_method in (
        "synthetic",
        "fly",
    )
    floor = 0.25 if model.dtype == torch.bfloat16 or model.quantization else 0.1
    # Some kernels prefill from the keys as they were before the cache rounded them.
    if has_narrow_cache(config):
        floor = 0.5
    return Standard(floor, is_greedy=not (is_lossy or model.logits_processors))


def _drain(engine: Any) -> None:
    """Steps until there is no work. No client is there yet to take the outputs."""
    with replaced(engine.scheduler, "make_stats", lambda *_, **__: None):
        while engine.scheduler.has_requests() or engine.batch_queue:
            engine.post_step(engine.step_fn()[1])


@cache
def _call_before_serving() -> None:
    """Plugins load inside the engine's constructor, which is too late to wrap it."""
    starting: list[Any] = []

    @patch(core.EngineCore, "_initialize_effective_attention_block_size")
    def _(stock: Stock, self: Any) -> None:
        stock(self)
        starting[:] = [self]

    @patch(core, "enable_envs_cache")  # its last statement
    def _(stock: Stock) -> None:
        stock()
        engine = starting.pop() if starting else None
        team = engine and getattr(engine.scheduler, "guards", None)
        if engine and team and "audit" in team.parts:
            try:
                with keeping_last_words():
                    team.parts["audit"].before_serving(engine)
            except Exception:
                engine.model_executor.shutdown()
                raise
