"""Holds a server's decoding, prefix cache and batching to its own fresh prefill."""

import secrets
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from platform_plugins.checks import agreement
from platform_plugins.checks.agreement import COARSEST_LIMIT, Standard, Trial, typical
from platform_plugins.checks.asks import Check, Tokens
from platform_plugins.checks.prompts import shuffled
from platform_plugins.cli.doctor import causes
from platform_plugins.cli.doctor.report import Finding, Report
from platform_plugins.cli.endpoint import Endpoint, Failed

# The dtype is unknown. Up to twice this, a float8 cache could be the reason.
_LEAST_FLOOR = 0.25
_BATCH = 4
Prepare = Callable[[Tokens], list[Tokens]]
"""Takes a new prompt, may send requests first, and gives the prompts of a trial."""


def logit_spacing(rows: list[list[float]]) -> float:
    """Logits in 16 bits lie on a grid, which is wide if they are large.

    It is the smallest step between any two of a token's likeliest logprobs.
    """
    steps = (b - a for row in rows for a, b in pairwise(sorted(row)))
    return min((step for step in steps if step > 1e-3), default=0)


class Comparisons:
    def __init__(
        self,
        server: Endpoint,
        report: Report,
        words: Tokens,
        start: Tokens,
        spacing: float,
    ) -> None:
        self._server, self._report = server, report
        self._words, self._start = words, start
        self._standard = Standard(floor=max(_LEAST_FLOOR, spacing))
        self._surely_wrong = 2 * self._standard.floor
        # New prompts each time, or a second run would start from the first one's cache.
        self._seed = secrets.token_hex()
        report.gap_limit = self._standard.floor

    def run(self, lengths: list[int], progress: Callable[[str], None]) -> bool:
        """Returns whether all is right."""
        name, trials = "decoding against prefill", []
        for length in lengths:
            progress(f"Decoding against prefill, at {length:,} tokens")
            trials.append(last := self.trial(name, length))
            self._report.gaps.append((length, last.decoding, last.cached))
            if last.symptom or last.shows_nothing:
                break
        if last.failure:
            raise Failed(str(last))
        gap = max(trial.decoding for trial in trials)
        if last.shows_nothing or last.symptom in ("decoding", "not_greedy"):
            cause = causes.DISAGREEMENTS[last.symptom or "decoding"]
            return self.judge(name, last, cause, gap)
        if not self.judge(name, Trial(last.length), "", gap):
            return False
        gap = max(trial.cached for trial in trials)
        cause = causes.DISAGREEMENTS["cached"]
        if not self.judge("cached against fresh", last, cause, gap):
            return False
        progress("Alone against batched")
        name, cause = "alone against batched", causes.DISAGREEMENTS["batched"]
        together = self.trial(name, lengths[0], partial(self._with_others, lengths[0]))
        if together.shows_nothing:
            return True
        return self.judge(name, together, cause, together.gap, "in a batch")

    def trial(self, name: str, length: int, prepare: Prepare | None = None) -> Trial:
        def attempt(number: int) -> Check[Trial]:
            prompt = self._prompt(length, (self._seed, name, number))
            prompts = prepare(prompt) if prepare else [prompt]
            return agreement.trial(prompts, self._standard)

        return self._server.run(typical(attempt, self._surely_wrong))

    def judge(
        self, name: str, trial: Trial, cause: str, gap: float, only: str = ""
    ) -> bool:
        """Adds a finding, and returns whether it is right."""
        if trial.shows_nothing:
            result = "unsure"
            detail = (
                f"At {trial.length:,} tokens, its answers do not split into the same "
                "tokens again, and it tells no ids."
            )
        elif trial.symptom:
            result = "wrong" if trial.is_wrong_past(self._surely_wrong) else "unsure"
            detail = f"{trial} That happens only {only}." if only else str(trial)
        elif self._standard.floor > COARSEST_LIMIT:
            result, cause = "unsure", causes.COARSE
            detail = (
                f"Its logits are rounded to steps of {self._standard.floor:.0f}, which "
                "would hide a fault."
            )
        else:
            result, cause = "right", ""
            detail = (
                f"At most {gap:.3f} nats a token apart, up to {trial.length:,} tokens."
            )
        self._report.checks.append(Finding(name, result, detail, cause))
        return result == "right"

    def _prompt(self, length: int, seed: object) -> Tokens:
        return self._start + shuffled(self._words, length - len(self._start), seed)

    def _with_others(self, length: int, prompt: Tokens) -> list[Tokens]:
        return [prompt, *(self._prompt(length, (prompt, n)) for n in range(1, _BATCH))]
