"""The runaway guard's part in vLLM's scheduler and its grammars."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from vllm.v1.request import Request, RequestStatus

from platform_plugins.engine import metrics
from platform_plugins.engine.counting import CountingScheduler
from platform_plugins.guards import runaway
from platform_plugins.guards.grammar_meter import MeteredGrammars
from platform_plugins.guards.grammar_trial import GrammarRefused
from platform_plugins.log import get_logger
from platform_plugins.mixing import mix_into

logger = get_logger(__name__)


class RunawayScheduler(CountingScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        grammars = self.structured_output_manager
        self._tokenizer = tokenizer = getattr(grammars, "tokenizer", None)
        self._watches_runs = self._options.runs("runaway") and tokenizer is not None
        self._is_whitespace = cache(lambda token: tokenizer.decode([token]).isspace())  # type: ignore[union-attr]
        self._next_look: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._meter: MeteredGrammars | None = None
        if self._watches_runs and self._options.enforcing:
            self._meter = mix_into(grammars, MeteredGrammars)
            self._meter.start()

    def _overrun_grammars(self) -> Iterator[tuple[Request, str]]:
        while self._meter and self._meter.dropped:
            request_id, why = self._meter.dropped.popitem()
            request = self.requests.get(request_id)
            if request is not None and not request.is_finished():
                self._guard_counts.add(metrics.FAILED, "parameters")
                error = GrammarRefused(why)
                logger.warning(
                    "The runaway guard fails request %r. %s", request.request_id, error
                )
                yield request, str(error)

    def _update_request_with_output(
        self, request: Request, *args: Any, **kwargs: Any
    ) -> tuple[list[int], bool]:
        tokens, stopped = super()._update_request_with_output(request, *args, **kwargs)
        if stopped or not (self._watches_runs and request.use_structured_output):
            return tokens, stopped
        if (cause := self._runaway_cause(request)) is None:
            return tokens, False
        self._guard_counts.add(metrics.RUNAWAY, cause)
        action = "ends" if self._options.enforcing else "would end"
        logger.warning(
            "The runaway guard %s request %r: endless %s under its grammar.",
            action,
            request.request_id,
            cause.replace("_", " "),
        )
        if not self._options.enforcing:
            self._next_look[request] = self.max_model_len
            return tokens, False
        request.status = RequestStatus.FINISHED_REPETITION
        request.stop_reason = f"runaway_{cause}"
        return tokens, True

    def _runaway_cause(self, request: Request) -> str | None:
        params, length = request.sampling_params, request.num_output_tokens
        shortest = min(runaway.LIMITS.values())
        if length < self._next_look.get(request, shortest):
            return None
        if params.ignore_eos or params.min_tokens or params.repetition_detection:
            return None

        token = request.output_token_ids[-1]
        cause, run = runaway.find_run(request.output_token_ids, self._is_whitespace)
        limit = runaway.LIMITS[cause]
        if run >= limit:
            prompt = request.prompt_token_ids or []
            text = self._tokenizer.decode(prompt[-2048:])  # type: ignore[union-attr]
            limit = max(limit, runaway.length_asked_for(prompt, text, token))
        if run >= limit:
            grammar = request.structured_output_request.grammar
            room = min(
                request.max_tokens - length, self.max_model_len - request.num_tokens
            )
            # One more, since the grammar has yet to be given this step's token.
            look = partial(runaway.never_ends, token, grammar.validate_tokens, room + 1)
            if self._meter.watched(look, [request]) if self._meter else look():
                return cause
            limit = run + shortest
        # No run can reach its limit sooner, so most steps do nothing.
        self._next_look[request] = length + min(limit - run, shortest)
        return None
