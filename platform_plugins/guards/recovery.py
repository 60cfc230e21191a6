"""What is done about a request whose logits the model spoilt, and how often.

First it is computed again, which cures stale memory and races. A request can also be
flagged through no fault of its own: attention multiplies the values of later tokens by
a weight of zero, so one NaN token poisons the healthy tokens before it in the same
chunk, and a neighbour may have taken those from the prefix cache.

If the fault comes back, the request is computed once more under a trace, which finds
the first bad value. Headroom then cures it, or the error names it.
"""

from dataclasses import dataclass, field

from vllm.v1.request import Request, RequestStatus

from platform_plugins.guards.headroom.structure import Plan, widest

# The code of the error for a request that could not be recovered.
MODEL_FAULT = "non_finite_logits"

# Each retry repeats the whole prompt, so one request must not have many.
MAX_RETRIES = 8
MAX_TRACES = 8
"""Not counting those that end in a widening."""
# A recomputed token is a prefill, so a fault in decoding shows only after it.
_TRACED_TOKENS = 8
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
    narrow_to: Plan | None = None
    """With `diagnose`: undo every widening but these."""


@dataclass(frozen=True)
class Diagnosis:
    advice: str
    where: str | None = None
    """The first bad value and its layer. None if the layers had none."""
    kernel: str | None = None
    widening: Plan = field(default_factory=dict)
    """What is now in effect to cure it."""

    def __str__(self) -> str:
        if self.where is None:
            return self.advice
        found = f"The first bad value was {self.where} (kernel {self.kernel})."
        return f"{found} {self.advice}".rstrip()


@dataclass
class Report:
    diagnoses: dict[str, Diagnosis] = field(default_factory=dict)
    widened: int = 0
    outdates_cache: bool = False
    settling: bool = False
    """No step may run until another `settle` has finished the work."""
    uncompiled: bool = False
    has_real_weights: bool = True
    # What the guards did at load, in the first report only.
    guards_on: tuple[str, ...] = ()
    preflight_findings: int = 0
    headroom_sites: int = 0


class Retries:
    """One request's retries: one for each position at which it is flagged."""

    def __init__(self) -> None:
        self._positions: set[int] = set()
        self._traces = 0
        self._last: Diagnosis | None = None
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
        """A fault is taken to be lasting once two traces in a row agree on it."""
        if diagnosis.widening:
            return True
        self._traces += 1
        is_new, self._last = diagnosis != self._last, diagnosis
        return is_new and self._traces <= MAX_TRACES


class Widenings:
    """Each is on trial until the request that it was made for has been answered."""

    def __init__(self) -> None:
        self._kept: Plan = {}
        self._trials: dict[Request, tuple[Plan, int]] = {}

    @property
    def are_on_trial(self) -> bool:
        return bool(self._trials)

    @property
    def have_cured(self) -> bool:
        return all(map(self._is_cured, self._trials))

    @property
    def plan(self) -> Plan:
        return widest(self._kept, *(plan for plan, _ in self._trials.values()))

    def add(self, request: Request, widening: Plan) -> None:
        earlier, _ = self._trials.get(request, ({}, 0))
        self._trials[request] = widest(earlier, widening), request.num_tokens

    def keep_all(self) -> None:
        self._kept, self._trials = self.plan, {}

    def judge(self) -> bool:
        """Ends the trials of finished requests. Returns whether the plan narrows."""
        before = self.plan
        for request in [r for r in self._trials if r.is_finished()]:
            if self._is_cured(request):
                self._kept = widest(self._kept, self._trials[request][0])
            del self._trials[request]
        return self.plan != before

    def _is_cured(self, request: Request) -> bool:
        if request.status == RequestStatus.FINISHED_ERROR:
            return False
        has_pooled = request.status == RequestStatus.FINISHED_STOPPED
        return has_pooled or request.num_tokens > self._trials[request][1]
