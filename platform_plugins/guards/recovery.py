"""What is done about a request whose logits the model spoilt, and how often.

First it is computed again, which cures stale memory and races. A request can also be
flagged through no fault of its own: attention multiplies the values of later tokens by
a weight of zero, so one NaN token poisons the healthy tokens before it in the same
chunk, and a neighbour may have taken those from the prefix cache.

If the fault comes back, the request is computed once more under a trace, which finds
the first bad value. Headroom then cures it, or the error names it.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

# The code of the error for a request that could not be recovered.
MODEL_FAULT = "non_finite_logits"

# Each retry repeats the whole prompt, so one request must not have many.
MAX_RETRIES = 8
MAX_TRACES = 8
# A recomputed token is a prefill, so a fault in decoding shows only after it.
_TRACED_TOKENS = 8
# A traced step is slow for every request in it.
MAX_FRUITLESS_TRACES = 20
_WINDOW_SECONDS = 60.0
# Recompiling stops every request, so a widened model waits this long for a lull.
SECONDS_BEFORE_SETTLING = 10.0


@dataclass(frozen=True)
class Orders:
    """What the scheduler asks of the workers, beside a step."""

    trace: frozenset[str] = frozenset()
    scrub: frozenset[int] = frozenset()
    """Blocks whose recurrent states to zero. vLLM zeroes only keys and values."""
    diagnose: tuple[str, ...] | None = None
    """Asks for a `Report`. The step has no tokens."""
    settle: bool = False
    """With `diagnose`: make a widened model fast again."""


@dataclass(frozen=True)
class Diagnosis:
    where: str | None
    """The first bad value, its layer and its kernel. None if the layers had none."""
    advice: str
    retry: bool = False
    widened: bool = False
    outdates_cache: bool = False

    def __str__(self) -> str:
        if self.where is None:
            return (
                "Every layer's result was finite, so the fault is in the output head "
                "or after it: try --fp32-reduce logits."
            )
        return f"The first bad value was {self.where}. {self.advice}".rstrip()


@dataclass
class Report:
    diagnoses: dict[str, Diagnosis] = field(default_factory=dict)
    settling: bool = False
    """No step may run until another `settle` has finished the work."""
    uncompiled: bool = False
    # What the guards did at load, in the first report only.
    preflight_findings: int = 0
    headroom_sites: int = 0


class Retries:
    """One request's retries: one for each position at which it is flagged."""

    def __init__(self) -> None:
        self._positions: set[int] = set()
        self._traces = 0
        self._places: set[str | None] = set()
        self.traced_until = 0
        """Its steps are traced while it has fewer tokens than this."""

    def take(self, position: int) -> bool:
        if position in self._positions or len(self._positions) >= MAX_RETRIES:
            return False
        self._positions.add(position)
        return True

    def start_tracing(self, position: int) -> None:
        self.traced_until = position + _TRACED_TOKENS

    def take_after(self, diagnosis: Diagnosis) -> bool:
        """A fault is taken to be lasting once two traces find it in the same place."""
        self._traces += 1
        is_new = diagnosis.retry or diagnosis.where not in self._places
        self._places.add(diagnosis.where)
        return is_new and self._traces <= MAX_TRACES


class Hopeless:
    """The last minute's failed diagnoses, so that poisonous prompts stay cheap."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=MAX_FRUITLESS_TRACES)
        self._known: OrderedDict[Hashable, tuple[float, Diagnosis]] = OrderedDict()

    def add(self, sequence: Hashable, diagnosis: Diagnosis) -> None:
        self._times.append(time.monotonic())
        self._known[sequence] = time.monotonic(), diagnosis
        self._known.move_to_end(sequence)
        if len(self._known) > MAX_FRUITLESS_TRACES:
            self._known.popitem(last=False)

    def recall(self, sequence: Hashable) -> Diagnosis | None:
        when, diagnosis = self._known.get(sequence, (-_WINDOW_SECONDS, None))
        return diagnosis if time.monotonic() - when < _WINDOW_SECONDS else None

    def allows_tracing(self) -> bool:
        return (
            len(self._times) < MAX_FRUITLESS_TRACES
            or time.monotonic() - self._times[0] >= _WINDOW_SECONDS
        )
