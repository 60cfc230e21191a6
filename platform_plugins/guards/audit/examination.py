"""The start-up check: which trials run, and what is to blame for a wrong one."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

from platform_plugins.checks import agreement
from platform_plugins.checks.agreement import (
    ADDED,
    COMPARED,
    Standard,
    Trial,
    first,
    repeated,
)
from platform_plugins.checks.asks import Check, Tokens
from platform_plugins.checks.prompts import shuffled

_SHORT, _LONG = 16, 256
# Decoding enters a new block this soon.
_BEFORE_BOUNDARY = 6
# Twice the length takes up to this many times as long.
_GROWTH = 2.5


def longest_request(config: Any) -> int:
    """Without chunked prefill, a prompt that overfills a step would wait for ever.

    vLLM 0.35 allows such a context when it is the model that turns chunking off.
    """
    scheduler, context = config.scheduler_config, config.model_config.max_model_len
    if scheduler.enable_chunked_prefill:
        return context
    step = scheduler.max_num_batched_tokens
    if speculation := config.speculative_config:
        step -= speculation.max_num_new_slots_for_drafting
    return min(context, step, scheduler.max_num_scheduled_tokens or step)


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
        """A long prompt beside a short one. Then longer ones beside more, while time
        lasts, or once if the first came near to failing."""
        room, deadline = self.max_length - ADDED, time.monotonic() + seconds
        length = -(-_LONG // self.block_size) * self.block_size - _BEFORE_BOUNDARY
        passed: list[Trial] = []
        while True:
            lengths = min(length, room), *[min(_SHORT, room)] * (len(passed) + 1)
            before = time.monotonic()
            trials = yield from repeated(partial(self._trial, lengths))
            if first(trials).symptom:
                return (yield from self._blame(lengths, trials))
            passed.append(first(trials))
            now = time.monotonic()
            has_time = now + _GROWTH * (now - before) < deadline
            is_near = len(passed) == 1 and passed[0].gap > passed[0].limit / 2
            if length >= room or not (has_time or is_near):
                worst = max(passed, key=lambda trial: trial.gap)
                return Outcome(worst, lengths[0] + COMPARED)
            length = 2 * length + _BEFORE_BOUNDARY

    def _trial(self, lengths: tuple[int, ...], number: int) -> Check[Trial]:
        prompts = [shuffled(self.words, n, (number, i)) for i, n in enumerate(lengths)]
        return agreement.trial(prompts, self.standard)

    def _blame(
        self, lengths: tuple[int, ...], wrong: dict[int, Trial]
    ) -> Check[Outcome]:
        short = yield from repeated(partial(self._trial, lengths[-1:]))
        long = yield from repeated(partial(self._trial, lengths[:1]))
        if first(long).symptom:
            lengths, wrong = lengths[:1], long
        elif first(short).symptom:
            lengths, wrong = lengths[-1:], short
        outcome = partial(Outcome, first(wrong), lengths[0], len(lengths) > 1)
        for feature in self.features:
            self.do_without(feature)
            for number in wrong:
                if (yield from self._trial(lengths, number)).symptom:
                    break
            else:
                return outcome(culprit=feature)
        return outcome(fails_always=bool(first(short).failure))
