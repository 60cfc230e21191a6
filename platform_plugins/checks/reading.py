"""Two cheap signs that a model's weights are read rightly: English, and copying."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from platform_plugins.checks.agreement import REPEATS, why_unsound
from platform_plugins.checks.asks import Ask, Check, Score, Tokens
from platform_plugins.checks.copying import (
    SHORTEST,
    Copying,
    copying,
    is_copied,
    said_twice,
)

# On the fixed paragraph, small working models score in the tens.
SUSPECT_PERPLEXITY = 300
_MOST_PROSE = 48


@dataclass(frozen=True)
class Texts:
    prose: Tokens
    words: Tokens
    start: Tokens
    """The token that begins every text, if the model has one."""


def perplexity(logprobs: Sequence[float]) -> float:
    return math.exp(min(-fmean(logprobs), 700))


def has_enough(words: Tokens) -> bool:
    return len(words) > SHORTEST // 2


def best_copying(
    words: Tokens, length: int, seed: object, start: Tokens = ()
) -> Check[Copying]:
    """A healthy model can fail on one draw of words."""
    for number in range(REPEATS):
        found = yield from copying(words, length, (seed, number), start)
        if found.failure or (found.copies_near and found.copies_far):
            break
    return found


def why_poor(texts: Texts, longest: int) -> Check[str | None]:
    """None also if its numbers fail, which other checks name."""
    prose = texts.prose[: min(longest - 1, _MOST_PROSE)]
    asks: list[Ask] = [Score(prose, len(prose) - 1)] if len(prose) > 1 else []
    if can_copy := has_enough(texts.words) and longest > SHORTEST + 1:
        asks.append(said_twice(texts.words, texts.start))
    # In one step, since a slow machine spends most of each in reading the weights.
    answers = (yield asks) if asks else []
    if any(map(why_unsound, answers)):
        return None
    found = perplexity(answers[0].logprobs) if len(prose) > 1 else 0
    if found > SUSPECT_PERPLEXITY:
        return f"The model's perplexity on plain English is {found:,.0f}."
    if can_copy and not is_copied(answers[-1]):
        copied = yield from best_copying(texts.words, SHORTEST, 0, texts.start)
        if not (copied.failure or copied.copies_near):
            return "The model cannot copy words that it has just seen."
    return None
