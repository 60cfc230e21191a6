"""Decides how far to move each site, from measurements of the calibration input."""

import math
from collections.abc import Callable, Sequence

from platform_plugins.guards.shared.peaks import Peak, first_bad
from platform_plugins.guards.shared.sites import Plan, widest
from platform_plugins.guards.shared.widener import NoHeadroom
from platform_plugins.options import MAX_HEADROOM_SHIFT

FLOAT16_MAX = 65504.0
# A site that peaks below this is left alone. One that does not is moved to the target.
_ROOM_TO_SPARE = FLOAT16_MAX / 2
_TARGET = FLOAT16_MAX / 8
# An overflow hides how large the value was.
_STEP = 4


def widened(plan: Plan, bad: Peak) -> Plan:
    """The plan with more room for a value that was not finite."""
    if bad.site is None:
        raise NoHeadroom("no exact rescaling reaches that value")
    if (shift := plan.get(bad.site, 0)) >= MAX_HEADROOM_SHIFT:
        raise NoHeadroom(f"it is divided by {2**shift} already, which is the most")
    return {**plan, bad.site: min(shift + _STEP, MAX_HEADROOM_SHIFT)}


def search(measure: Callable[[Plan], Sequence[Peak]], floor: Plan) -> list[Plan]:
    """Plans that keep the calibration input finite, the best first."""
    plan = floor
    while bad := first_bad(peaks := measure(plan)):
        try:
            plan = widened(plan, bad)
        except NoHeadroom as why:
            raise NoHeadroom(f"{bad} is {bad.value}, and {why}") from None
    if floor and plan == floor:  # replicas that are given one plan must end with it
        return [plan, plan]
    # Room made for Q is taken from K, so the roomier plan may not fit.
    return [widest(floor, _with_room(peaks, plan)), plan]


def _with_room(peaks: Sequence[Peak], least: Plan) -> Plan:
    plan: dict[str, int] = {}
    for peak in peaks:
        if peak.site and (peak.value > _ROOM_TO_SPARE or peak.site in least):
            shift = math.ceil(math.log2(max(peak.value, 1) / _TARGET))
            if peak.site.endswith(".inner"):  # only the experts' last value is seen
                shift = max(shift, least.get(peak.site, 0) + 2)
            plan[peak.site] = min(
                max(shift, plan.get(peak.site, 0)), MAX_HEADROOM_SHIFT
            )
    return {site: shift for site, shift in plan.items() if shift}
