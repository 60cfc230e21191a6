"""Serves a model as `vllm serve` would, and measures it inside and out."""

import json
import math
import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from platform_plugins.checks.layers import DECODED, LayerReport, describe_damage
from platform_plugins.checks.prompts import MORE_WORDS, PROSE
from platform_plugins.cli.doctor import causes
from platform_plugins.cli.doctor.report import Finding, LayerPeak, Report
from platform_plugins.cli.endpoint import GREEDY, Declined, Failed
from platform_plugins.cli.local_server import DidNotStart, LocalServer, serving

_LAYERS = "each layer"


def examine(
    arguments: Sequence[str],
    report: Report,
    prompt: str | None,
    check_up: Callable[[LocalServer], None],
    progress: Callable[[str], None],
) -> None:
    progress(f"Starting vllm serve {report.model}")
    try:
        with serving(arguments) as server:
            check_up(server)
            report.notes += server.kernel_swaps()
            _look_inside(server, report, prompt, progress)
    except DidNotStart as error:
        report.refusal = str(error)
    if "The audit refuses" in (report.refusal or ""):
        progress("Starting it again without the audit, to measure it")
        try:
            with serving([*arguments, "--no-audit"]) as server:
                _look_inside(server, report, prompt, progress)
        except DidNotStart as error:
            report.notes.append(f"Its layers were not measured: {error}")


def _look_inside(
    server: LocalServer,
    report: Report,
    prompt: str | None,
    progress: Callable[[str], None],
) -> None:
    try:
        progress("Measuring each layer")
        texts = filter(None, (PROSE, prompt))
        survey = json.loads(server.call_workers("survey_peaks", *texts)[0])
        report.dtype, report.limit = survey["dtype"], survey["limit"]
        report.notes += survey["notes"]
        report.headroom_factors = survey["factors"]
        report.layers = _by_layer(survey["peaks"])
        progress("Comparing each layer with Transformers'")
        _add_verdict(_compare(server, prompt), report)
    except Failed as error:
        report.notes.append(f"Its layers were not measured: {error}")


def _compare(server: LocalServer, prompt: str | None) -> LayerReport:
    text = "\n\n".join(filter(None, (prompt, PROSE, MORE_WORDS, PROSE)))
    tokens = json.loads(server.call_workers("record_layers", text)[0])
    salt = secrets.token_hex()
    with suppress(Failed):  # the recording then shows where
        try:
            body = {"max_tokens": DECODED, "ignore_eos": True, **GREEDY}
            server.post("completions", prompt=tokens, cache_salt=salt, **body)
        except Declined:
            server.request("POST", "pooling", input=tokens, cache_salt=salt)
    return LayerReport.from_json(server.call_workers("compare_layers")[0])


def _add_verdict(found: LayerReport, report: Report) -> None:
    report.reference = found.layers
    if wrong := found.first_wrong:
        detail = f"Its output is wrong. The fault starts in {wrong}."
        cause = causes.KERNEL if wrong.worst.kernel else causes.MODEL_CODE
        finding = Finding(_LAYERS, "wrong", detail, cause)
    elif found.damaged_file:
        finding = Finding(_LAYERS, "wrong", describe_damage(found.damaged_file))
    elif found.limitation:
        detail = f"Not every layer was compared with Transformers': {found.limitation}."
        finding = Finding(_LAYERS, "skipped", detail)
    else:
        detail = "All agree with Transformers in float32, as far as rounding allows."
        finding = Finding(_LAYERS, "right", detail)
        report.checks[:] = [
            replace(x, cause=causes.CHECKPOINT) if x.cause == causes.WEIGHTS else x
            for x in report.checks
        ]
    # What it names explains the other checks' symptoms.
    report.checks.insert(
        0 if finding.result == "wrong" else len(report.checks), finding
    )


def _by_layer(peaks: list[tuple[str, str, float]]) -> list[LayerPeak]:
    worst: dict[str, LayerPeak] = {}
    for layer, place, value in peaks:
        block = re.match(r".*?\.\d+(?=\.)", layer)
        name = block[0] if block else layer
        known = worst.get(name)
        # After the first value that is not finite, the rest only inherit it.
        if known is None or (math.isfinite(known.peak) and not value <= known.peak):
            worst[name] = LayerPeak(name, value, f"the {place} of {layer}")
    return list(worst.values())
