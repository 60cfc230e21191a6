"""Refuses, by name, files that can only give garbage.

It looks at the loaded model, which is fast on the device, and goes back to the
checkpoint only to find the name of something that is wrong.
"""

from platform_plugins.guards.base import Guard, Metric

FINDINGS = Metric(
    "vllm:guard_preflight_findings",
    "Faults that preflight found in a model's files and did not refuse.",
)
GUARD = Guard(
    "preflight",
    setup=f"{__name__}.setup:PreflightSetup",
    api=f"{__name__}.api:PreflightApi",
    scheduler=f"{__name__}.scheduler:PreflightScheduler",
    worker=f"{__name__}.worker:PreflightWorker",
    optional_roles=("scheduler",),
    metrics=(FINDINGS,),
)
