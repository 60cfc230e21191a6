"""Prompts of any length, out of ordinary words, in an order that no model expects."""

import random

from platform_plugins.checks.asks import Tokens

PROSE = (
    "The village stood at the foot of a hill, where the river turned to the south. "
    "Every morning the baker opened his shop before the sun came up, and the smell of "
    "fresh bread filled the street. The children walked to school together, and in the "
    "afternoon they played in the fields until it was time to go home for dinner."
)
MORE_WORDS = (
    " water stone green music table seven window paper horse light money garden"
    " winter market doctor letter island mountain number yellow animal station"
)
_PHRASE = 6


def shuffled(words: Tokens, length: int, seed: object) -> Tokens:
    """A phrase recurs, each time before other words, and is begun once more at the end.

    So speculation from the prompt has something to propose, and is likely to be wrong.
    """
    chance = random.Random(f"{length}/{seed}")
    tokens, phrase = chance.choices(words, k=length), chance.choices(words, k=_PHRASE)
    for end in range(length + 1, _PHRASE, -max(length // 4, 2 * _PHRASE)):
        tokens[end - _PHRASE : end] = phrase
    return tuple(tokens[:length])
