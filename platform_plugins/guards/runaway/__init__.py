"""Ends output that a grammar has trapped, and bounds the work of any grammar."""

from platform_plugins.guards.base import Guard, Metric
from platform_plugins.guards.runaway.runs import LIMITS

RUNAWAY = Metric(
    "vllm:guard_runaway_requests",
    "Requests whose output under a grammar could not end by itself.",
    tuple(LIMITS),
)
GUARD = Guard(
    "runaway",
    api=f"{__name__}.api:RunawayApi",
    scheduler=f"{__name__}.scheduler:RunawayScheduler",
    metrics=(RUNAWAY,),
)
