"""Serves a model as `vllm serve` would, and measures it inside and out."""

import json
import math
import re
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from platform_plugins.checks.asks import Answer
from platform_plugins.checks.prompts import PROSE
from platform_plugins.cli.doctor.report import LayerPeak, Report
from platform_plugins.cli.endpoint import Failed
from platform_plugins.cli.local_server import DidNotStart, LocalServer, serving


def examine(
    arguments: Sequence[str],
    report: Report,
    prompt: str | None,
    check_up: Callable[[LocalServer], Answer],
    progress: Callable[[str], None],
) -> None:
    progress(f"Starting vllm serve {report.model}")
    try:
        with serving(arguments) as server:
            prose = check_up(server)
            report.notes += re.findall(r"\] (.*so the audit serves with.*)", server.log)
            progress("Measuring each layer")
            texts = filter(None, (PROSE, prompt))
            survey = json.loads(server.call_workers("survey_peaks", *texts)[0])
    except DidNotStart as error:
        report.refusal = str(error)
        return
    except Failed as error:
        report.notes.append(f"Its layers were not measured: {error}")
        return
    report.dtype, report.limit = survey["dtype"], survey["limit"]
    report.notes += survey["notes"]
    report.headroom_factors = survey["factors"]
    report.layers = _by_layer(survey["peaks"])
    if report.perplexity is not None:
        progress("Comparing with Transformers")
        _compare(survey["checkpoint"], prose, report)


def _compare(checkpoint: dict[str, Any], prose: Answer, report: Report) -> None:
    from platform_plugins.cli.doctor.reference import Unavailable, reference_logprobs

    try:
        expected = reference_logprobs(list(map(int, prose.tokens)), **checkpoint)
    except Unavailable as why:
        report.notes.append(f"Not compared with Transformers: {why}.")
        return
    report.transformers_perplexity = math.exp(-fmean(expected))
    pairs = zip(prose.logprobs[1:], expected, strict=True)
    report.logprob_gap = fmean(abs(found - wanted) for found, wanted in pairs)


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
