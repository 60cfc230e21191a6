"""The runaway guard's part in vLLM's scheduler and its grammars."""

from __future__ import annotations

from functools import cache, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import vllm.envs
from vllm.v1.request import Request, RequestStatus

from platform_plugins.guards.base import Messages, SchedulerPart
from platform_plugins.guards.runaway import RUNAWAY, runs
from platform_plugins.guards.runaway.grammar_meter import MeteredGrammars
from platform_plugins.guards.runaway.trial_process import TrialProcess
from platform_plugins.guards.runaway.trials import GrammarRefused
from platform_plugins.log import get_logger
from platform_plugins.mixing import mix_into

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput

    from platform_plugins.guards.dispatcher import Dispatcher

logger = get_logger(__name__)


class RunawayScheduler(SchedulerPart):
    def __init__(self, dispatcher: Dispatcher, scheduler: Scheduler) -> None:
        super().__init__(dispatcher, scheduler)
        grammars = self.scheduler.structured_output_manager
        self._tokenizer: Any = getattr(grammars, "tokenizer", None)
        self._is_whitespace = cache(lambda t: self._tokenizer.decode([t]).isspace())
        self._next_look: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._meter: MeteredGrammars | None = None
        if self._tokenizer is not None and self.options.enforcing:
            self._meter = mix_into(grammars, MeteredGrammars)
            is_behind_rust = vllm.envs.VLLM_USE_RUST_FRONTEND
            trials = TrialProcess(self.config) if is_behind_rust else None
            self._meter.start(not self.dispatcher.clock.counts_steps, trials)

    def inspect_output(self, output: ModelRunnerOutput, orders: Messages) -> None:
        self._fail_dropped()

    def _fail_dropped(self) -> None:
        while self._meter and self._meter.dropped:
            request_id, why = self._meter.dropped.popitem()
            request = self.scheduler.requests.get(request_id)
            if request is not None and not request.is_finished():
                error = str(GrammarRefused(why))
                logger.warning(
                    "The runaway guard fails request %r. %s", request_id, error
                )
                self.scheduler.fail_request(request, "parameters", error)

    def turn_off(self) -> None:
        if self._meter:
            self._meter.stop(self.scheduler.requests.values())
        self._fail_dropped()

    def should_stop(self, request: Request) -> bool:
        if self._tokenizer is None:
            return False
        if (cause := self._runaway_cause(request)) is None:
            return False
        self.dispatcher.count(RUNAWAY, cause)
        action = "ends" if self.options.enforcing else "would end"
        logger.warning(
            "The runaway guard %s request %r: endless %s under its grammar.",
            action,
            request.request_id,
            cause.replace("_", " "),
        )
        if not self.options.enforcing:
            self._next_look[request] = self.scheduler.max_model_len
            return False
        request.status = RequestStatus.FINISHED_REPETITION
        if vllm.envs.VLLM_USE_RUST_FRONTEND:  # which would call a response complete
            request.status = RequestStatus.FINISHED_LENGTH_CAPPED
        request.stop_reason = f"runaway_{cause}"
        return True

    def _runaway_cause(self, request: Request) -> str | None:
        params, length = request.sampling_params, request.num_output_tokens
        shortest = min(runs.LIMITS.values())
        if length < self._next_look.get(request, shortest):
            return None
        if params.ignore_eos or params.min_tokens or params.repetition_detection:
            return None

        token = request.output_token_ids[-1]
        cause, run = runs.find_run(request.output_token_ids, self._is_whitespace)
        limit = runs.LIMITS[cause]
        if run >= limit:
            prompt = request.prompt_token_ids or []
            text = self._tokenizer.decode(prompt[-2048:])
            limit = max(limit, runs.length_asked_for(prompt, text, token))
        if run >= limit:
            grammar = request.structured_output_request.grammar
            room = min(
                request.max_tokens - length,
                self.scheduler.max_model_len - request.num_tokens,
            )
            # One more, since the grammar has yet to be given this step's token.
            look = partial(runs.never_ends, token, grammar.validate_tokens, room + 1)
            if self._meter.watched(look, [request]) if self._meter else look():
                return cause
            limit = run + shortest
        # No run can reach its limit sooner, so most steps do nothing.
        self._next_look[request] = length + min(limit - run, shortest)
        return None
