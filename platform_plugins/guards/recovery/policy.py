"""How often a request is tried again, and which of its widenings are kept."""

from vllm.v1.request import Request, RequestStatus

from platform_plugins.guards.shared.fault import Diagnosis
from platform_plugins.guards.shared.sites import Plan, widest

# Each retry repeats the whole prompt, so one request must not have many.
MAX_RETRIES = 8
MAX_TRACES = 8
"""Not counting those that end in a widening."""
# A recomputed token is a prefill, so a fault in decoding shows only after it.
_TRACED_TOKENS = 8
# Recompiling stops every request, so a widened model waits this long for a lull.
SECONDS_BEFORE_RECOMPILING = 10.0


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
