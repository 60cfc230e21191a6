"""A known answer: a trained model copies words that it has been shown."""

import random
from dataclasses import dataclass
from statistics import fmean

from platform_plugins.checks.agreement import why_unsound
from platform_plugins.checks.asks import Check, Score, Tokens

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
    parts = [answer.logprobs[i * _WORDS :][_HINT:_WORDS] for i in range(3)]
    unseen, near_loss, far_loss = (-fmean(part or [0]) for part in parts)
    return Copying(length, unseen, near_loss, far_loss)
