"""Holds what decoding saw of a request against a fresh prefill of the same tokens."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from itertools import accumulate

from platform_plugins.checks.agreement import EXTRA_TOKENS, TIMES_NOISE, why_unsound
from platform_plugins.checks.asks import Answer, Check, Score, Tokens
from platform_plugins.guards.audit.signs import FEWEST_ROWS, WINDOW, Trail
from platform_plugins.kernels.row_scan import Reading


class Source(Enum):
    DECODING = "decoding"
    CACHE = "the prefix cache"
    CONNECTOR = "the KV connector"


@dataclass(frozen=True)
class Finding:
    gap: float = 0.0
    """In nats a token, over the worst window."""
    limit: float = 0.0
    spent: int = 0
    source: Source | None = None
    """None unless the output is wrong."""
    failure: str | None = None
    """Why the prefill shows nothing."""

    def __str__(self) -> str:
        assert self.source
        return (
            "The model's output was wrong: it differs from a fresh prefill of the "
            f"same tokens by {self.gap:.2f} nats a token, where rounding explains "
            f"{self.limit:.2f}. The bad state came from {self.source.value}."
        )


class Verification:
    """Of the rows that are not verified yet, and whose tokens are among `tokens`."""

    def __init__(self, tokens: Tokens, trail: Trail, floor: float) -> None:
        self._tokens, self._trail, self._floor = tokens, trail, floor
        first = trail.verified_rows
        rows = zip(trail.positions[first:], trail.flags[first:], strict=True)
        self._rows = [(at, Reading.of(f)) for at, f in rows if at < len(tokens)]
        self._has_first_row = first == 0
        self._spent = 0

    def __len__(self) -> int:
        return len(self._rows)

    def run(self) -> Check[Finding]:
        found = yield from self._compare()
        return replace(found, spent=self._spent)

    def _compare(self) -> Check[Finding]:
        seen = [reading.logprob for _, reading in self._rows]
        if isinstance(fresh := (yield from self._score()), str):
            return Finding(failure=fresh)
        if (gap := _gap(seen, fresh)) <= self._floor:
            return Finding(gap, self._floor)
        if isinstance(perturbed := (yield from self._score(perturbed=True)), str):
            return Finding(failure=perturbed)
        limit = max(self._floor, TIMES_NOISE * _gap(fresh, perturbed))
        if gap <= limit:
            return Finding(gap, limit)
        source = yield from self._blame(seen, fresh, limit)
        return Finding(gap, limit, source=source)

    def _blame(
        self, seen: list[float], fresh: list[float], limit: float
    ) -> Check[Source]:
        """A prefill that goes on from the request's blocks has no decoding in it."""
        cached, loaded = self._trail.cached, self._trail.loaded
        suspects = [(Source.CACHE, cached)] if cached else []
        suspects += [(Source.CONNECTOR, cached + loaded)] if loaded else []
        for source, length in suspects:
            again = yield from self._score(cached=length)
            if isinstance(again, str) or _gap(again, fresh) > limit:
                return source
        # Nor has its first row, which tells where those blocks are cached no more.
        if suspects and self._has_first_row and abs(seen[0] - fresh[0]) > limit:
            return suspects[-1][0]
        return Source.DECODING

    def _score(
        self, perturbed: bool = False, cached: int = 0
    ) -> Check[list[float] | str]:
        """What each row's reading should have been, or else why that is unknown."""
        tokens, start = self._tokens, self._rows[0][0]
        if perturbed:  # more tokens change the kernels' shapes too
            tokens += tokens[-EXTRA_TOKENS:]
        self._spent += len(tokens) - cached
        answer: Answer
        (answer,) = yield [Score(tokens, len(tokens) - start, perturbed, cached)]
        if why := why_unsound(answer):
            return why
        scores = []
        for at, reading in self._rows:
            # A prefill scores decoding's likeliest token only where that was drawn.
            was_drawn = reading.is_likeliest(int(tokens[at]))
            scores.append((answer.logprobs if was_drawn else answer.best)[at - start])
        return scores


def _gap(ours: list[float], theirs: list[float]) -> float:
    moves = (abs(a - b) for a, b in zip(ours, theirs, strict=True))
    sums, width = list(accumulate(moves, initial=0.0)), min(WINDOW, len(ours))
    windows = (late - early for early, late in zip(sums, sums[width:], strict=False))
    return max(windows) / max(width, FEWEST_ROWS)
