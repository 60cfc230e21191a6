"""Whether a server's model reads English, and copies."""

import random
import secrets
from collections.abc import Callable, Sequence

from platform_plugins.checks.agreement import REPEATS
from platform_plugins.checks.asks import Generate, Tokens
from platform_plugins.checks.copying import SHORTEST
from platform_plugins.checks.prompts import MORE_WORDS
from platform_plugins.checks.reading import (
    SUSPECT_PERPLEXITY,
    best_copying,
    has_enough,
    perplexity,
)
from platform_plugins.cli.doctor import causes
from platform_plugins.cli.doctor.report import Finding, Report
from platform_plugins.cli.endpoint import Endpoint, Failed

_LOOKS_WRONG = "Its output is finite but looks wrong."
_SHOWN, _HINT = 16, 4


def check_english(logprobs: Sequence[float], report: Report) -> Finding:
    report.perplexity = perplexity(logprobs)
    detail = f"Its perplexity on plain English is {report.perplexity:,.1f}."
    if report.perplexity <= SUSPECT_PERPLEXITY:
        return Finding("plain English", "right", detail)
    return Finding("plain English", "wrong", f"{_LOOKS_WRONG} {detail}", causes.WEIGHTS)


def check_copying(
    server: Endpoint,
    words: Tokens,
    start: Tokens,
    lengths: list[int],
    report: Report,
    progress: Callable[[str], None],
) -> Finding:
    lengths = [length for length in lengths if length >= SHORTEST]
    if not lengths or not has_enough(words):
        return Finding("copying", "skipped", "Its prompts or its words are too few.")
    for length in lengths:
        progress(f"Copying, at {length:,} tokens")
        found = server.run(best_copying(words, length, secrets.token_hex(), start))
        if found.failure:
            raise Failed(f"With a prompt of {length:,} tokens: {found.failure}")
        report.copying.append((length, found.unseen, found.near, found.far))
        if not found.copies_near:
            detail = (
                f"{_LOOKS_WRONG} At {length:,} tokens it cannot copy words that it has "
                f"just seen: its loss is {found.near:.1f}, against {found.unseen:.1f} "
                "on new words."
            )
            cause = causes.WEIGHTS if length == lengths[0] else causes.LENGTH
            return Finding("copying", "wrong", detail, cause)
        if not found.copies_far:
            detail = f"It cannot copy words from {length:,} tokens back."
            return Finding("copying", "unsure", detail, causes.LENGTH)
    return Finding("copying", "right", f"It copies across {lengths[-1]:,} tokens.")


def check_copying_by_writing(server: Endpoint) -> Finding:
    """For a server that cannot score a prompt: it must go on with a repeated list."""
    for _ in range(REPEATS):
        words = random.sample(MORE_WORDS.split(), _SHOWN)
        prompt = " ".join([*words, *words, *words[:_HINT]])
        written = server.write(Generate((prompt,), 2 * _SHOWN)).split()
        if written[:_HINT] == words[_HINT : 2 * _HINT]:
            return Finding("copying", "right", "It goes on with a repeated list.")
    detail = f"{_LOOKS_WRONG} It cannot copy words that it has just seen twice."
    return Finding("copying", "wrong", detail, causes.WEIGHTS)
