"""Examines a server that embeds or reranks."""

import math
from collections.abc import Sequence

from platform_plugins.checks.prompts import MORE_WORDS, PROSE
from platform_plugins.cli.doctor import causes
from platform_plugins.cli.doctor.report import Finding
from platform_plugins.cli.endpoint import CannotTell, Declined, Endpoint, Failed

_QUERY = "Where did the village stand?"
# Of a text's distance from another.
_MOST_MOVEMENT = 0.5


def check_pooling(
    server: Endpoint, prompt: str | None, why_no_text: Declined
) -> list[Finding]:
    others = [MORE_WORDS, PROSE, *filter(None, [prompt])]
    for results, name in ((_embeddings, "embeddings"), (_scores, "scores")):
        try:
            (alone,) = results(server, [PROSE])
        except Declined:
            continue
        other, batched, *rest = results(server, others)
        numbers = (x for result in (alone, other, batched, *rest) for x in result)
        if not all(x is not None and math.isfinite(x) for x in numbers):
            raise Failed(f"Its {name} are not finite.")
        if other == batched:
            raise Failed(causes.FLAT_POOLING)
        finite = Finding(
            "finite output", "right", f"Its {name} are finite, and differ."
        )
        findings = [finite, _batching(alone, batched, other)]
        if results is _scores:
            findings.append(_ranking(batched[0], other[0]))
        return findings
    raise CannotTell(f"It neither completes, embeds nor reranks: {why_no_text}")


def _embeddings(server: Endpoint, texts: list[str]) -> list[list[float]]:
    reply = server.post("embeddings", input=texts, encoding_format="float")
    return [item["embedding"] for item in reply["data"]]


def _scores(server: Endpoint, texts: list[str]) -> list[list[float]]:
    results = server.post("rerank", query=_QUERY, documents=texts)["results"]
    in_order = sorted(results, key=lambda result: result["index"])
    return [[result["relevance_score"]] for result in in_order]


def _batching(
    alone: Sequence[float], batched: Sequence[float], other: Sequence[float]
) -> Finding:
    share = math.dist(alone, batched) / math.dist(other, batched)
    detail = f"A text moves in a batch by {share:.1%} of its distance from another."
    if share < _MOST_MOVEMENT:
        return Finding("alone against batched", "right", detail)
    cause = causes.DISAGREEMENTS["batched"]
    return Finding("alone against batched", "wrong", detail, cause)


def _ranking(relevant: float, irrelevant: float) -> Finding:
    if relevant > irrelevant:
        return Finding("ranking", "right", "It ranks an answer above a list of words.")
    detail = "It ranks a list of words above the answer to its query."
    return Finding("ranking", "unsure", detail, causes.RANKING)
