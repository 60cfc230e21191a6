"""Which finished requests are scored again, within a share of the engine's work."""

from __future__ import annotations

from typing import TYPE_CHECKING

from platform_plugins.checks.agreement import (
    FULL,
    Standard,
    Trial,
    first,
    follow_up,
    repeated,
)
from platform_plugins.checks.asks import Answer, Check
from platform_plugins.guards.shared.fault import parameters_in_use

if TYPE_CHECKING:
    from vllm.v1.request import Request

_STEPS = FULL.continued + 2
# One tie would sway the mean of fewer tokens, and more would dilute a late fault.
_GREEDY_TOKENS = range(16, 65)
_PATIENCE = 8


class Allowance:
    """Kept in both tokens and steps, since either can be what bounds a server."""

    def __init__(self, share: float) -> None:
        self._share, self._tokens, self._steps, self._goal = share, 0.0, 0.0, 0

    def book(self, theirs: int, ours: int) -> None:
        """One step's tokens."""
        self._tokens += self._share * theirs - ours
        self._steps = min(self._steps + self._share * bool(theirs) - bool(ours), _STEPS)

    def affords(self, tokens: int) -> bool:
        if self._steps < _STEPS:
            return False
        # It saves up for the first one's length, or only short ones would be chosen.
        self._goal = self._goal or tokens
        if self._tokens < max(self._goal, tokens):
            return False
        self._tokens, self._goal = tokens, 0
        return True


class PreferenceForHits:
    """A cached prefix is where wrong text that reads fluently comes from."""

    def __init__(self) -> None:
        self._since_a_hit = _PATIENCE

    def accepts(self, is_hit: bool) -> bool:
        """Any request, where hits are rare."""
        self._since_a_hit = 0 if is_hit else self._since_a_hit + 1
        return is_hit or self._since_a_hit > _PATIENCE


def is_plain_text(request: Request) -> bool:
    """Whether its tokens are all that the model was given."""
    extras = request.mm_features, request.lora_request, request.resumable
    is_text = request.prompt_embeds is None and request.sampling_params is not None
    return is_text and not any(extras)


def rescore(request: Request, standard: Standard) -> Check[Trial]:
    """Goes on from its cached blocks. If it was greedy, its own tokens count too."""
    tokens, params = tuple(request.all_token_ids), request.sampling_params
    is_steered = params.extra_args or params.trace_decode_token_ids
    is_greedy = params.temperature == 0 and not (
        is_steered or parameters_in_use(params)
    )
    count = min(request.num_output_tokens, _GREEDY_TOKENS[-1])
    start = len(tokens)
    if is_greedy and count in _GREEDY_TOKENS:
        start -= count
    prompt, answer = tokens[:start], Answer(tokens[start:])

    def attempt(_number: int) -> Check[Trial]:
        return follow_up([prompt], [answer], request.cache_salt, standard)

    trials = yield from repeated(attempt)
    return first(trials)
