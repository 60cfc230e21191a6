"""Cheap signs of garbage. They are never a verdict, and only earn a verification."""

from __future__ import annotations

import math
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from platform_plugins.kernels.row_scan import ENTROPY_STEPS, LEAST_READING

WINDOW = 16
FEWEST_ROWS = 8
"""Fewer say too little, since one odd row would sway them."""
MARGIN, _WIDE_MARGIN = 0.25, 0.45
"""In nats above its usual level, where an uncertainty is a weak and a strong sign."""
_FEWEST_REQUESTS, _RECENT_REQUESTS = 8, 256
_LOOPS = ((32, 0.6), (16, 0.4))
"""Tokens, and the share of their trigrams that repeat. The second shows a short cycle
before a stream has carried 32 tokens of it."""
_LARGEST_RATION, _RATION_FOR_A_REQUEST = 8.0, 0.0025
_WARY_VERIFICATIONS = 16
_FIRST_LEVEL = 0.55
"""Of the most uncertainty that there can be, until it has seen some requests."""
_CHOICES = [math.exp((step - 1) / ENTROPY_STEPS) for step in range(64)]
"""By a reading's entropy: how many equally likely tokens are as uncertain."""


@dataclass
class Trail:
    """What decoding saw of one request. With speculation, each step's first row."""

    cached: int
    """Tokens that it took from the prefix cache."""
    loaded: int
    """And those after them, from a connector."""
    positions: array[int] = field(default_factory=lambda: array("i"))
    """Of the token that was drawn from each row."""
    flags: array[int] = field(default_factory=lambda: array("i"))
    next_look: int = 0
    peak: float = 0.0
    verified_rows: int = 0
    verified_length: int = 0
    spent: int = 0
    """Tokens that its verifications have computed."""
    cleared_uncertainty: float = 0.0
    is_loop_cleared: bool = False

    def uncertainty(self) -> float:
        """Arimoto's conditional entropy over its last rows. Missing ones are certain.

        Word salad too is sure how its words end, which would pull a plain mean down.
        """
        flags = self.flags[-WINDOW:]
        choices = sum([_CHOICES[flag // LEAST_READING] for flag in flags])
        return math.log((choices + WINDOW - len(flags)) / WINDOW)


class UsualLevels:
    """Of the peaks of uncertainty in this server's recent requests."""

    def __init__(self, vocab_size: int) -> None:
        self.median = self.fence = self.high = _FIRST_LEVEL * math.log(vocab_size)
        self._peaks: deque[float] = deque(maxlen=_RECENT_REQUESTS)

    def add(self, peak: float) -> None:
        self._peaks.append(peak)
        if (count := len(self._peaks)) < _FEWEST_REQUESTS:
            return
        peaks = sorted(self._peaks)
        lower, self.median, upper = (peaks[n * count // 4] for n in (1, 2, 3))
        # 19 in 20 stay under this, whatever the traffic.
        self.high = peaks[-max(3, count // 20)]
        # From the quartiles, so that a few odd requests cannot move it.
        self.fence = upper + (upper - lower)


def loops(output: Sequence[int]) -> bool:
    return any(_repeats(output[-count:], share) for count, share in _LOOPS)


def _repeats(tokens: Sequence[int], share: float) -> bool:
    if len(tokens) < FEWEST_ROWS:
        return False
    if len(set(tokens)) > (1 - share) * len(tokens) + 2:
        return False  # each new token makes a new trigram
    trigrams = set(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(trigrams) / (len(tokens) - 2) > share


class Signs:
    """Says which requests earn a verification."""

    def __init__(self, vocab_size: int) -> None:
        self.levels = UsualLevels(vocab_size)
        # Weak signs are rationed, since some traffic shows them all the time.
        self._ration = _LARGEST_RATION
        self._wariness = 0
        """How many more verifications must agree, since one has not."""

    def note_request(self) -> None:
        self._ration = min(_LARGEST_RATION, self._ration + _RATION_FOR_A_REQUEST)

    def note_verdict(self, was_wrong: bool) -> None:
        self._wariness = (
            _WARY_VERIFICATIONS if was_wrong else max(self._wariness - 1, 0)
        )

    def forget_faults(self) -> None:
        self._wariness = 0

    def are_shown(self, uncertainty: float, output: Sequence[int]) -> bool:
        levels = self.levels
        if uncertainty > _WIDE_MARGIN + levels.high:
            return True
        if self._wariness:  # faults seldom come alone
            return uncertainty > levels.median or loops(output)
        if self._ration < 1:
            return uncertainty > levels.high and loops(output)
        # Half is kept for loops and outliers, which no other sign would show.
        has_spare = self._ration > _LARGEST_RATION / 2
        level = min(levels.fence, levels.high) if has_spare else levels.fence
        if is_weak := uncertainty > MARGIN + level or loops(output):
            self._ration -= 1
        return is_weak
