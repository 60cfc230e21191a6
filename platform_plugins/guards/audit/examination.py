"""The start-up check: which trials run, and what is to blame for a wrong one."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial

from platform_plugins.checks import agreement
from platform_plugins.checks.agreement import ADDED, Standard, Trial, first, repeated
from platform_plugins.checks.asks import Check, Tokens
from platform_plugins.checks.prompts import shuffled

_SHORT, _LONG, _BATCH = 32, 256, 3
# Decoding enters a new block this soon.
_BEFORE_BOUNDARY = 6
# Twice the length takes up to this many times as long.
_GROWTH = 2.5


class Feature(Enum):
    """What a request can be run without, and how to serve without it."""

    CACHE = "prefix caching", "serve with --no-enable-prefix-caching"
    DRAFTS = "speculative decoding", "remove --speculative-config"
    GRAPHS = "graphs, compiled code or replay", "serve with --enforce-eager"


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    """The wrong one, or else the one with the largest gap."""
    longest: int
    is_batched: bool = False
    culprit: Feature | None = None
    fails_always: bool = False
    """Short prompts fail too, so it is not a matter of length."""

    def __str__(self) -> str:
        text = f"{self.trial}{' That happens only in a batch.' * self.is_batched}"
        if self.culprit is None:
            return text
        name, cure = self.culprit.value
        return f"{text} It is right without {name}: {cure}."


@dataclass(frozen=True)
class Examination:
    words: Tokens
    standard: Standard
    block_size: int
    max_length: int
    features: tuple[Feature, ...]
    do_without: Callable[[Feature | None], None]

    def run(self, seconds: float) -> Check[Outcome]:
        """A long prompt, a batch of short ones, then longer ones while time lasts."""
        room, started = self.max_length - ADDED, time.monotonic()
        blocks = -(-(_LONG + _BEFORE_BOUNDARY) // self.block_size)
        length = min(blocks * self.block_size - _BEFORE_BOUNDARY, room)
        shapes, passed, took = [(length, 1), (min(_SHORT, room), _BATCH)], [], 0.0
        while shapes:
            size, batch = shapes.pop(0)
            before = time.monotonic()
            trials = yield from repeated(partial(self._trial, size, batch))
            if first(trials).symptom:
                return (yield from self._blame(size, batch, trials))
            passed.append(first(trials))
            took = max(took, time.monotonic() - before)
            has_time = time.monotonic() + _GROWTH * took < started + seconds
            if not shapes and length < room and has_time:
                length = min(2 * length + _BEFORE_BOUNDARY, room)
                shapes.append((length, 1))
        return Outcome(max(passed, key=lambda trial: trial.gap), length)

    def _trial(self, length: int, batch: int, number: int) -> Check[Trial]:
        prompts = [shuffled(self.words, length, (number, i)) for i in range(batch)]
        return agreement.trial(prompts, self.standard)

    def _blame(
        self, length: int, batch: int, wrong: dict[int, Trial]
    ) -> Check[Outcome]:
        outcome = partial(Outcome, first(wrong), length, is_batched=False)
        alone = yield from repeated(partial(self._trial, min(_SHORT, length), 1))
        if batch > 1 and not first(alone).symptom:
            outcome = partial(outcome, is_batched=True)
        for feature in self.features:
            self.do_without(feature)
            for number in wrong:
                if (yield from self._trial(length, batch, number)).symptom:
                    break
            else:
                return outcome(culprit=feature)
        return outcome(fails_always=bool(first(alone).failure))
