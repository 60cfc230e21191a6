"""A known answer: a trained model copies words that it has been shown."""

import random
from dataclasses import dataclass
from statistics import fmean

from platform_plugins.checks.agreement import why_unsound
from platform_plugins.checks.asks import Answer, Check, Score, Tokens

_WORDS, _HINT = 16, 4
SHORTEST = 4 * _WORDS
# Of the loss on words that cannot be guessed.
_COPIED = 0.6


@dataclass(frozen=True)
class Copying:
    """Mean losses, in nats a token."""

    length: int
    unseen: float = 0
    near: float = 0
    """On words shown just before."""
    far: float = 0
    """On words shown at the start of the prompt."""
    failure: str | None = None

    @property
    def copies_near(self) -> bool:
        return not self.failure and self.near <= _COPIED * self.unseen

    @property
    def copies_far(self) -> bool:
        return not self.failure and self.far <= _COPIED * self.unseen


def copying(
    words: Tokens, length: int, seed: object, start: Tokens = ()
) -> Check[Copying]:
    """Runs far + filler + near + near + far, with no word in two of those parts.

    Before them comes `start`, the token without which some models read badly.
    """
    chance = random.Random(f"{length}/{seed}")
    mixed = tuple(chance.sample(words, len(words)))
    far, near, rest = mixed[:_WORDS], mixed[_WORDS : 2 * _WORDS], mixed[2 * _WORDS :]
    filler = tuple(chance.choices(rest or near, k=length - SHORTEST))
    (answer,) = yield [Score(start + far + filler + near + near + far, 3 * _WORDS)]
    if failure := why_unsound(answer):
        return Copying(length, failure=failure)
    return Copying(length, *_losses(answer))


def said_twice(words: Tokens, start: Tokens) -> Score:
    """The cheapest test, whose answer `is_copied` reads."""
    near = tuple(random.Random(0).sample(words[1:], _WORDS))
    return Score(start + words[:1] + near + near, 2 * _WORDS)


def is_copied(answer: Answer) -> bool:
    return Copying(0, *_losses(answer)).copies_near


def _losses(answer: Answer) -> tuple[float, float, float]:
    parts = [answer.logprobs[i * _WORDS :][_HINT:_WORDS] for i in range(3)]
    unseen, near, far = (-fmean(part or [0]) for part in parts)
    return unseen, near, far
