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
"""A shorter window counts as this long, or one odd row would make a sign."""
MARGIN = 0.25
"""In nats: how far above its usual level an uncertainty is far."""
_FEWEST_REQUESTS, _RECENT_REQUESTS = 8, 256
_LOOP_TOKENS, _REPEATED_SHARE = 32, 0.6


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
        """The mean entropy of its last rows."""
        flags = self.flags[-WINDOW:]
        steps = sum([flag // LEAST_READING - 1 for flag in flags])
        return steps / ENTROPY_STEPS / max(len(flags), FEWEST_ROWS)


class UsualLevel:
    """The peak of uncertainty that 19 in 20 of this server's requests stay under."""

    def __init__(self, vocab_size: int) -> None:
        # Until it has seen some: half of the most that there can be.
        self.value = math.log(vocab_size) / 2
        self._peaks: deque[float] = deque(maxlen=_RECENT_REQUESTS)

    def add(self, peak: float) -> None:
        self._peaks.append(peak)
        if (count := len(self._peaks)) >= _FEWEST_REQUESTS:
            self.value = sorted(self._peaks)[-max(3, count // 20)]


def loops(output: Sequence[int]) -> bool:
    tokens = output[-_LOOP_TOKENS:]
    if len(tokens) < FEWEST_ROWS:
        return False
    if len(set(tokens)) > (1 - _REPEATED_SHARE) * len(tokens) + 2:
        return False  # each new token makes a new trigram
    trigrams = set(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(trigrams) / (len(tokens) - 2) > _REPEATED_SHARE


class LoopRation:
    """Some traffic loops all the time, as benchmarks do. A model that is sure of its
    loop is verified only while such loops are rare, or have lately been faults."""

    _MOST, _EARNED_BY_A_REQUEST = 4.0, 0.02

    def __init__(self) -> None:
        self._left = self._MOST

    def earn(self) -> None:
        self._left = min(self._MOST, self._left + self._EARNED_BY_A_REQUEST)

    def refill(self) -> None:
        self._left = self._MOST

    @property
    def has_any(self) -> bool:
        return self._left >= 1

    def take(self) -> None:
        self._left -= 1
