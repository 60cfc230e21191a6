"""Tries each new grammar before the server does any work on it."""

from __future__ import annotations

from concurrent.futures import Future
from typing import TYPE_CHECKING

from vllm.v1.structured_output import backend_xgrammar

from platform_plugins.guards.base import ApiPart
from platform_plugins.guards.runaway.trials import GrammarTrials, stock_parse

if TYPE_CHECKING:
    from vllm import PoolingParams, SamplingParams
    from vllm.v1.engine.input_processor import InputProcessor

    from platform_plugins.guards.dispatcher import Dispatcher


class RunawayApi(ApiPart):
    def __init__(self, dispatcher: Dispatcher, input_processor: InputProcessor) -> None:
        super().__init__(dispatcher, input_processor)
        # Each rank's trial would take its own time, and so reach its own verdict.
        can_refuse = self.options.enforcing and not dispatcher.clock.counts_steps
        self._trials: GrammarTrials | None = None
        if can_refuse and input_processor.tokenizer is not None:
            self._trials = GrammarTrials(self.config, input_processor.tokenizer)
            backend_xgrammar.validate_xgrammar_grammar = self._trials.parse

    def turn_off(self) -> None:
        backend_xgrammar.validate_xgrammar_grammar = stock_parse

    def pending_check(
        self, params: SamplingParams | PoolingParams
    ) -> Future[str] | None:
        return self._trials.start(params) if self._trials else None

    def check_params(self, params: SamplingParams | PoolingParams) -> None:
        if self._trials:
            self._trials.check(params)
