"""What is done about a request whose logits the model spoilt, and how often.

First it is computed again, which cures stale memory and races. A request can also be
flagged through no fault of its own: attention multiplies the values of later tokens by
a weight of zero, so one NaN token poisons the healthy tokens before it in the same
chunk, and a neighbour may have taken those from the prefix cache.

If the fault comes back, the request is computed once more under a trace, which finds
the first bad value. Headroom then cures it, or the error names it.
"""

from platform_plugins.guards.base import Guard, Metric

RECOMPUTED = Metric(
    "vllm:guard_recomputations", "Times that a flagged request was computed again."
)
TRACED = Metric(
    "vllm:guard_traces", "Times that a fault was traced to its first bad value."
)
GUARD = Guard(
    "recovery",
    scheduler=f"{__name__}.scheduler:RecoveryScheduler",
    worker=f"{__name__}.worker:RecoveryWorker",
    needs=("sentinel",),
    metrics=(RECOMPUTED, TRACED),
)
