"""Keeps float16 activations in range, by powers of two that cancel out."""

from platform_plugins.guards.base import Guard, Metric

RESCALED = Metric(
    "vllm:guard_headroom_rescales",
    "Sites that headroom rescaled, at load or to cure a request, and the times that "
    "it turned to float32 for an encoder.",
    ("calibration", "request", "encoder"),
)
GUARD = Guard(
    "headroom",
    setup=f"{__name__}.float16:Float16Setup",
    worker=f"{__name__}.worker:HeadroomWorker",
    metrics=(RESCALED,),
    worker_methods=(f"{__name__}.survey:survey_peaks",),
)
