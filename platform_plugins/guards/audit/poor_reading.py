"""Asks the reference why a model reads badly at start-up, and acts on its answer."""

from __future__ import annotations

import json
import uuid
from typing import TYPE_CHECKING

from platform_plugins.checks.asks import Check, Generate, Tokens
from platform_plugins.checks.layers import DECODED, LayerReport, describe_damage
from platform_plugins.checks.prompts import PROSE
from platform_plugins.guards.audit import DISAGREEMENTS, READS_BADLY
from platform_plugins.guards.audit.restarts import RefusalDetails
from platform_plugins.guards.shared.startup_errors import StartupError
from platform_plugins.guards.shared.stepping import step_until_idle
from platform_plugins.log import get_logger

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

    from platform_plugins.guards.audit.remedies import Remedy
    from platform_plugins.guards.audit.requests import Client
    from platform_plugins.guards.dispatcher import Dispatcher

logger = get_logger(__name__)

# A wrong kernel mostly shows in the first layer, and vLLM waits only so long.
_SECONDS = 120


def explain_poor_reading(
    symptom: str,
    guards: Dispatcher,
    engine: EngineCore,
    client: Client,
    remedies: list[Remedy],
) -> None:
    logger.info("%s So the audit compares each layer with Transformers'.", symptom)
    prompt = json.loads(engine.collective_rpc("record_layers", args=(PROSE,))[0])
    client.start(_decode(tuple(prompt)), lambda _: None)
    step_until_idle(engine, lambda: False)
    answers = engine.collective_rpc("compare_layers", args=(str(_SECONDS),))
    report = LayerReport.from_json(answers[0])
    details = None
    if report.is_serious and (wrong := report.first_wrong):
        cause = f"{symptom} The fault starts in {wrong}."
        others = [r for r in remedies if wrong.worst.kernel in r.suspects]
        details = RefusalDetails(cause, remedies=tuple(others)).to_json()
        flags = "".join(f"{remedy.flag}, or " for remedy in others)
        cause += f" Try {flags}`vllm-platform selftest`. --no-audit serves it as it is."
    elif report.damaged_file:
        cause = f"{symptom} {describe_damage(report.damaged_file)}"
    else:
        guards.count(READS_BADLY)
        logger.warning("%s %s", symptom, _no_fault(report))
        return
    if guards.options.enforcing:
        raise StartupError(f"The audit refuses to serve. {cause}", details)
    guards.count(DISAGREEMENTS)
    logger.error("The audit would stop here. %s", cause)


def _decode(prompt: Tokens) -> Check[None]:
    yield [Generate(prompt, DECODED, uuid.uuid4().hex)]


def _no_fault(report: LayerReport) -> str:
    if wrong := report.first_wrong:
        return (
            f"No layer is wrong enough to explain that. The first to differ is {wrong}."
        )
    if report.limitation:
        return f"The reference could not check every layer: {report.limitation}."
    return "Every layer agrees with Transformers', so the checkpoint is like that."
