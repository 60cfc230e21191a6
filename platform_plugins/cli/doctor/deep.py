"""`--deep`: conditions under which servers that pass the other checks still fail."""

import re
from collections.abc import Callable
from functools import partial

from platform_plugins.checks.agreement import ADDED
from platform_plugins.checks.asks import Generate, Tokens
from platform_plugins.cli.doctor import causes
from platform_plugins.cli.doctor.comparisons import Comparisons, Prepare
from platform_plugins.cli.endpoint import Endpoint

_AT_ONCE, _CANCELLED = 8, 4
# The usual sizes of a block all divide it.
_EDGE = 256
# A healthy server gets about so many prompts of each length, and so many short ones.
_PER_LENGTH, _SHORT_REQUESTS = 4, 70


class Deep:
    def __init__(self, server: Endpoint, longest: int) -> None:
        self._server, self._longest = server, longest
        found = re.search(r'[{,]block_size="(\d+)"', server.metrics())
        block = max(int(found[1]), 1) if found else _EDGE
        edge = -(-_EDGE // block) * block
        self._edge = edge if edge < longest else (longest - 1) // block * block

    def load(self, lengths: list[int]) -> str:
        requests = _PER_LENGTH * len(lengths) + _SHORT_REQUESTS
        tokens = _PER_LENGTH * sum(lengths) + _SHORT_REQUESTS * (self._edge + ADDED)
        return (
            f"--deep sends about {requests} requests with {tokens:,} prompt tokens in "
            f"all, {_AT_ONCE} at a time at most. The longest has "
            f"{lengths[-1] + ADDED:,} tokens. A doubtful result gets up to nine tries"
        )

    def run(self, comparisons: Comparisons, progress: Callable[[str], None]) -> None:
        edges = [self._edge - 1, self._edge, self._edge + 1] if self._edge else []
        length = min(_EDGE + 10, self._longest)
        conditions: list[tuple[str, list[int], Prepare, str, str]] = [
            ("a hit at a block's edge", edges, self._seen, "after a hit", "cached"),
            (
                "cancelled requests",
                [length],
                self._cancelled,
                "after a cancel",
                "cached",
            ),
            ("identical requests", [length], _identical, "with twins", "twins"),
        ]
        for name, lengths, prepare, only, kind in conditions:
            progress(name.capitalize())
            trials = map(partial(comparisons.trial, name, prepare=prepare), lengths)
            ranked = sorted(trials, key=lambda trial: (bool(trial.symptom), trial.gap))
            for worst in ranked[-1:]:
                cause = causes.DISAGREEMENTS[kind]
                comparisons.judge(name, worst, cause, worst.gap, only)

    def _seen(self, prompt: Tokens) -> list[Tokens]:
        self._server.answer(Generate(prompt, 1))
        return [prompt]

    def _cancelled(self, prompt: Tokens) -> list[Tokens]:
        """Before the first token and after some. The trial then takes their blocks."""
        for num_events in range(_CANCELLED):
            self._server.cancel(Generate(prompt, ADDED), num_events)
        return [prompt]


def _identical(prompt: Tokens) -> list[Tokens]:
    return [prompt] * _AT_ONCE
