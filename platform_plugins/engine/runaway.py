"""The runaway guard's part in vLLM's scheduler and its grammars."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from platform_plugins.engine import metrics
from platform_plugins.engine.counting import CountingScheduler
from platform_plugins.guards import runaway
from platform_plugins.log import get_logger
from platform_plugins.mixing import mix_into

logger = get_logger(__name__)

_GRAMMAR_THREADS = 8


class RunawayScheduler(CountingScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        grammars = self.structured_output_manager
        self._tokenizer = tokenizer = getattr(grammars, "tokenizer", None)
        self._watches_runs = self._options.runs("runaway") and tokenizer is not None
        self._is_whitespace = cache(lambda token: tokenizer.decode([token]).isspace())  # type: ignore[union-attr]
        self._next_look: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        if self._watches_runs and self._options.enforcing:
            mix_into(grammars, _Grammars).add_threads()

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
            if runaway.never_ends(
                token, lambda tokens: len(grammar.validate_tokens(tokens)), room + 1
            ):
                return cause
            limit = run + shortest
        # No run can reach its limit sooner, so most steps do nothing.
        self._next_look[request] = length + min(limit - run, shortest)
        return None


class _Grammars(StructuredOutputManager):
    def add_threads(self) -> None:
        """vLLM has one for two cores, so a slow grammar would hold up the others."""
        if self.executor._max_workers < _GRAMMAR_THREADS:
            self.executor: ThreadPoolExecutor = ThreadPoolExecutor(_GRAMMAR_THREADS)

    def _create_grammar(self, request: Request, backend: Any) -> Any:
        # vLLM accepts the request's own setting, and then uses only the server's.
        if request.sampling_params.structured_outputs.disable_any_whitespace:
            backend = copy.copy(backend)
            backend.disable_any_whitespace = True
        return super()._create_grammar(request, backend)
