"""Catches output that is finite and wrong, by holding the model against itself."""

from platform_plugins.guards.base import Guard, Metric

AUDITED = Metric(
    "vllm:guard_audited_requests", "Finished requests that the audit scored again."
)
VERIFIED = Metric(
    "vllm:guard_verified_requests",
    "Requests whose output the audit held back, and compared with a fresh prefill.",
)
DISAGREEMENTS = Metric(
    "vllm:guard_audit_disagreements",
    "Requests and start-ups in which the model disagreed with itself.",
)
READS_BADLY = Metric(
    "vllm:guard_model_reads_badly",
    "1 if the model cannot read English or copy, and no layer was found at fault.",
    is_gauge=True,
)
GUARD = Guard(
    "audit",
    setup=f"{__name__}.setup:AuditSetup",
    api=f"{__name__}.api:AuditApi",
    scheduler=f"{__name__}.scheduler:AuditScheduler",
    worker=f"{__name__}.worker:AuditWorker",
    metrics=(AUDITED, VERIFIED, DISAGREEMENTS, READS_BADLY),
    worker_methods=(
        f"{__name__}.layer_check:record_layers",
        f"{__name__}.layer_check:compare_layers",
    ),
)
