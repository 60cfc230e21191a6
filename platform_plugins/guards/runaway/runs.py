"""Tells output that a grammar has trapped from output that is merely repetitive.

A grammar forbids the end token until it is satisfied. A model that settles on
whitespace, or on one token inside a string, then runs to the limit. With no grammar
the model is free to stop, so nothing here applies.
"""

import re
from collections.abc import Callable, Sequence
from itertools import groupby, takewhile

# In tokens. Indentation and rules of dashes are far shorter.
LIMITS = {"whitespace": 256, "repeated_token": 512}
# A grammar that takes this many more is not going to end the run.
_LOOKAHEAD = 4096
# As in "1,000 times" or "600 dashes".
_COUNT = re.compile(r"(?<![\d,.])(\d{1,2},\d{3}|\d{3,5})\s*(?:x\b|[a-z]+s\b)", re.I)


def find_run(
    tokens: Sequence[int], is_whitespace: Callable[[int], bool]
) -> tuple[str, int]:
    """The kind and the length of the run that `tokens` ends in."""
    last = tokens[-1]
    blank = is_whitespace(last)
    belongs = is_whitespace if blank else last.__eq__
    length = sum(1 for _ in takewhile(belongs, reversed(tokens)))
    return "whitespace" if blank else "repeated_token", length


def length_asked_for(prompt: Sequence[int], text: str, token: int) -> int:
    """The longest run that the prompt could be asking for, or showing, and a margin."""
    counts = [int(count.replace(",", "")) for count in _COUNT.findall(text)]
    counts += [len(list(run)) for same, run in groupby(prompt) if same == token]
    return max(counts, default=0) * 5 // 4


def never_ends(
    token: int, accepted: Callable[[list[int]], list[int]], room: int
) -> bool:
    """Whether the grammar would take `token` for all the room that is left."""
    count = min(room, _LOOKAHEAD)
    return len(accepted([token] * count)) == count
