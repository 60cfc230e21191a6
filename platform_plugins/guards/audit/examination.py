"""The start-up check: which trials run, and what is to blame for a wrong one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING

from platform_plugins.checks import agreement
from platform_plugins.checks.agreement import (
    ADDED,
    BRIEF,
    FULL,
    Size,
    Standard,
    Trial,
    first,
    repeated,
)
from platform_plugins.checks.asks import Check, Tokens
from platform_plugins.checks.prompts import shuffled

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_SHORT, _LONG = 16, 256
# Decoding enters a new block this soon.
_BEFORE_BOUNDARY = 6
# Twice the length takes up to this many times as long.
_GROWTH = 2.5


def longest_request(config: VllmConfig) -> int:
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
class Evidence:
    """The trials that were wrong, so that another engine can repeat them."""

    lengths: tuple[int, ...]
    numbers: tuple[int, ...]
    gap: float | None
    """The smallest. None where the symptom was not a gap."""

    @classmethod
    def of(cls, lengths: tuple[int, ...], wrong: dict[int, Trial]) -> Evidence:
        gaps = [t.gap for t in wrong.values() if t.symptom in ("decoding", "cached")]
        return cls(lengths, tuple(wrong), min(gaps, default=None))


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    """The wrong one, or else the one with the largest gap."""
    longest: int
    evidence: Evidence | None = None
    is_batched: bool = False
    culprit: Feature | None = None
    fails_always: bool = False
    """Short prompts fail too, so it is not a matter of length."""
    is_marginal: bool = False
    """Another engine's wrong trials pass here, but with much the same gap."""

    def __str__(self) -> str:
        text = str(self.trial)
        if self.is_batched:
            text += " That happens only in a batch."
        if self.culprit is None:
            return text
        name, cure = self.culprit.value
        return f"{text} It is right without {name}: {cure}."


@dataclass
class Examination:
    """It can be stopped at any time, and `outcome` is then what it has established."""

    words: Tokens
    standard: Standard
    block_size: int
    max_length: int
    features: tuple[Feature, ...]
    do_without: Callable[[Feature | None], None]
    now: Callable[[], float]
    outcome: Outcome | None = None
    is_in_doubt: bool = False
    """A trial was wrong, and it is not yet known whether by chance, or why."""

    def run(self, seconds: float) -> Check[Outcome]:
        """A brief trial, and a long prompt beside a short one. Then longer ones beside
        more, while time lasts, or once if the first came near to failing."""
        room, deadline = self.max_length - ADDED, self.now() + seconds
        self.outcome, self.is_in_doubt = None, False
        # So few tokens can pass a slow machine in time, but never fail one.
        brief = yield from self._trial((_SHORT,), 0, BRIEF)
        if not brief.symptom:
            self.outcome = Outcome(brief, _SHORT + BRIEF.compared)
        length = -(-_LONG // self.block_size) * self.block_size - _BEFORE_BOUNDARY
        passed: list[Trial] = []
        while True:
            neighbours = [min(_SHORT, room)] * (len(passed) + 1)
            lengths = (min(length, room), *neighbours)
            before = self.now()
            trials = yield from repeated(partial(self._trial, lengths))
            if first(trials).symptom:
                return (yield from self._blame(lengths, trials))
            passed.append(first(trials))
            worst = max(passed, key=lambda trial: trial.gap)
            self.outcome = Outcome(worst, lengths[0] + FULL.compared)
            self.is_in_doubt, now = False, self.now()
            has_time = now + _GROWTH * (now - before) < deadline
            is_near = len(passed) == 1 and worst.gap > worst.limit / 2
            if length >= room or not (has_time or is_near):
                return self.outcome
            length = 2 * length + _BEFORE_BOUNDARY

    def repeat(self, evidence: Evidence) -> Check[Outcome]:
        """The trials that the last engine failed. All must pass, with half its gap."""
        self.outcome, self.is_in_doubt = None, True
        trials = []
        for number in evidence.numbers:
            trials.append((yield from self._trial(evidence.lengths, number)))
        worst = max(trials, key=lambda trial: (trial.symptom is not None, trial.gap))
        is_marginal = evidence.gap is not None and worst.gap > evidence.gap / 2
        longest = evidence.lengths[0] + FULL.compared
        self.outcome = Outcome(worst, longest, is_marginal=is_marginal)
        return self.outcome

    def _trial(
        self, lengths: tuple[int, ...], number: int, size: Size = FULL
    ) -> Check[Trial]:
        prompts = [shuffled(self.words, n, (number, i)) for i, n in enumerate(lengths)]
        trial = yield from agreement.trial(prompts, self.standard, size)
        self.is_in_doubt |= trial.symptom is not None
        return trial

    def _blame(
        self, lengths: tuple[int, ...], wrong: dict[int, Trial]
    ) -> Check[Outcome]:
        self.outcome = None
        if not first(wrong).failure:  # which may be the model's own, at any length
            self.outcome = Outcome(
                first(wrong), lengths[0], Evidence.of(lengths, wrong)
            )
        short = yield from repeated(partial(self._trial, lengths[-1:]))
        long = yield from repeated(partial(self._trial, lengths[:1]))
        if first(long).symptom:
            lengths, wrong = lengths[:1], long
        elif first(short).symptom:
            lengths, wrong = lengths[-1:], short
        self.outcome = outcome = Outcome(
            first(wrong),
            lengths[0],
            Evidence.of(lengths, wrong),
            is_batched=len(lengths) > 1,
            fails_always=bool(first(short).failure),
        )
        for feature in self.features:
            self.do_without(feature)
            for number in wrong:
                if (yield from self._trial(lengths, number)).symptom:
                    break
            else:
                self.outcome = replace(outcome, culprit=feature, fails_always=False)
                break
        return self.outcome
