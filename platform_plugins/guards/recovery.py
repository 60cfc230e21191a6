"""When a flagged request is worth computing again.

A request can be flagged through no fault of its own. Attention multiplies the values
of later tokens by a weight of zero, so one NaN token poisons the healthy tokens before
it in the same chunk, and a neighbour may have taken those from the prefix cache.
"""

# Each retry repeats the whole prompt, so one request must not have many.
MAX_RETRIES = 8


class Retries:
    """One request's retries: one for each position at which it is flagged."""

    def __init__(self) -> None:
        self._positions: set[int] = set()

    def take(self, position: int) -> bool:
        if position in self._positions or len(self._positions) >= MAX_RETRIES:
            return False
        self._positions.add(position)
        return True
