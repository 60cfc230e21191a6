"""Holds a request back until its grammar has passed a trial."""

from concurrent.futures import Future
from typing import Any

from vllm.v1.structured_output import backend_xgrammar

from platform_plugins.guards.base import ApiPart
from platform_plugins.guards.runaway.grammar_trial import GrammarRefused, GrammarTrials

_stock_parse = backend_xgrammar.validate_xgrammar_grammar


class RunawayApi(ApiPart):
    _trials: GrammarTrials | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.options.enforcing and (tokenizer := self.owner.tokenizer) is not None:
            self._trials = GrammarTrials(self.config, tokenizer, _stock_parse)
            backend_xgrammar.validate_xgrammar_grammar = self._trials.parse

    def pending(self, params: Any) -> Future[str] | None:
        constraint = getattr(params, "structured_outputs", None)
        if self._trials and constraint and not constraint.all_constraints_none():
            return self._trials.verdict(params)
        return None

    def check_params(self, params: Any) -> None:
        if (verdict := self.pending(params)) and (why := verdict.result()):
            raise GrammarRefused(why)
