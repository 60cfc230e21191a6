"""Never lets a token out that was drawn from logits that are not finite, or flat."""

from platform_plugins.guards.base import CAUSES, Guard, Metric

FLAGGED = Metric(
    "vllm:guard_flagged_tokens",
    "Times that the sentinel found no token could be drawn from a request's logits.",
    CAUSES,
)
EVICTED = Metric(
    "vllm:guard_evicted_blocks", "KV cache blocks evicted after a fault in the model."
)
GUARD = Guard(
    "sentinel",
    api=f"{__name__}.api:SentinelApi",
    scheduler=f"{__name__}.scheduler:SentinelScheduler",
    worker=f"{__name__}.worker:SentinelWorker",
    metrics=(FLAGGED, EVICTED),
)
