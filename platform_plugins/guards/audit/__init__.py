"""Catches output that is finite and wrong, by holding the model against itself."""

from platform_plugins.guards.base import Guard, Metric

AUDITED = Metric(
    "vllm:guard_audited_requests", "Finished requests that the audit scored again."
)
DISAGREEMENTS = Metric(
    "vllm:guard_audit_disagreements",
    "Audits in which the model disagreed with itself, again and again.",
)
GUARD = Guard(
    "audit",
    api=f"{__name__}.api:AuditApi",
    scheduler=f"{__name__}.scheduler:AuditScheduler",
    worker=f"{__name__}.worker:AuditWorker",
    metrics=(AUDITED, DISAGREEMENTS),
)
