"""Examines a running server from outside, with the checks that it can take."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from platform_plugins.checks import agreement
from platform_plugins.checks.agreement import ADDED
from platform_plugins.checks.asks import Answer, Generate, Tokens
from platform_plugins.checks.prompts import MORE_WORDS, PROSE
from platform_plugins.cli.doctor import causes, chatting, reading
from platform_plugins.cli.doctor.comparisons import Comparisons, logit_spacing
from platform_plugins.cli.doctor.deep import Deep
from platform_plugins.cli.doctor.pooling import check_pooling
from platform_plugins.cli.doctor.report import Finding, Report
from platform_plugins.cli.endpoint import CannotScore, Declined, Endpoint, Failed

DEFAULT_LENGTH = 2048
_LENGTHS = (74, 266, 1034, 4106, 16394, 65546, 262154)
_COMPARISONS = "decoding against prefill"


class Checkup:
    def __init__(
        self,
        server: Endpoint,
        report: Report,
        progress: Callable[[str], None],
        max_length: int | None,
        is_deep: bool,
    ) -> None:
        self._server, self._report, self._progress = server, report, progress
        self._add = report.checks.append
        self._chats_sensibly = False
        wanted = max_length or (is_deep and server.max_length) or DEFAULT_LENGTH
        self._longest = min(wanted, server.max_length or wanted) - ADDED
        self._deep = Deep(server, self._longest) if is_deep else None

    def run(self, prompt: str | None) -> None:
        if self._deep:
            self._progress(self._deep.load(self._lengths()))
        self._progress("Asking for plain output")
        try:
            try:
                self._check_numbers()
            except Declined as why:
                self._report.checks += check_pooling(self._server, prompt, why)
                return
            if prompt:
                self._progress("Answering the prompt")
                found, self._report.answer = chatting.check_prompt(self._server, prompt)
                self._add(found)
            self._progress("Chatting")
            found, self._chats_sensibly = chatting.check_chat(self._server)
            self._add(found)
            self._check_by_scoring()
        except Failed as failure:
            cause = causes.of(failure)
            self._add(Finding("finite output", "wrong", str(failure), cause))

    def _lengths(self) -> list[int]:
        return [*(n for n in _LENGTHS if n < self._longest / 1.5), self._longest]

    def _check_numbers(self) -> None:
        try:
            answer = self._server.generate(Generate((PROSE[:60],), 8))
        except CannotScore as why:
            return self._add(Finding("finite output", "skipped", str(why)))
        if failure := agreement.why_unsound(answer):
            raise Failed(failure)
        is_flat = len(set(answer.logprobs)) == 1 and len(answer.logprobs) > 1
        if is_flat and answer.logprobs[0] < causes.FLAT_LOGPROB:
            raise Failed(causes.FLAT)
        detail = "Its logits are finite, and differ."
        self._add(Finding("finite output", "right", detail))

    def _check_by_scoring(self) -> None:
        server = self._server
        is_fragile = server.may_die_on_scoring_a_cached_prefix()
        try:
            prose, rows = server.read(self._unseen(PROSE, is_fragile), likeliest=5)
            more, _ = server.read(self._unseen(MORE_WORDS, is_fragile))
        except Declined as why:
            self._add(Finding(_COMPARISONS, "skipped", f"It scores no prompt. {why}"))
            self._progress("Copying")
            return self._add_excusably(reading.check_copying_by_writing(server))
        words, start = _words(prose, more)
        if isinstance(words[0], str):  # text can be split into more tokens
            self._longest = self._longest * 3 // 4
        if is_fragile:
            self._add(Finding(_COMPARISONS, "skipped", causes.OLD_ENGINE))
        else:
            spacing = logit_spacing(rows[1:])
            comparisons = Comparisons(server, self._report, words, start, spacing)
            if comparisons.run(self._lengths(), self._progress) and self._deep:
                self._deep.run(comparisons, self._progress)
        # The number that makes a text unseen cannot be guessed.
        logprobs = prose.logprobs[len(prose.logprobs) // 4 if is_fragile else 1 :]
        if max(logprobs) > 0.01:
            detail = "It returns logits, where this needs logprobs."
            return self._add(Finding("copying", "skipped", detail))
        self._add_excusably(reading.check_english(logprobs, self._report))
        self._add_excusably(
            reading.check_copying(
                server, words, start, self._lengths(), self._report, self._progress
            )
        )

    @staticmethod
    def _unseen(text: str, must_be: bool) -> str:
        """Its first block must differ from any that the server has cached."""
        return f"{secrets.randbelow(10**7)}. {text}" if must_be else text

    def _add_excusably(self, found: Finding) -> None:
        """Some chat models are poor at anything but a chat."""
        is_excused = found.result == "wrong" and self._chats_sensibly
        self._add(replace(found, result="unsure") if is_excused else found)


def _words(prose: Answer, more: Answer) -> tuple[Tokens, Tokens]:
    """For prompts. Also the token that the server puts before every text, if any."""
    if isinstance(prose.tokens[0], str):
        words = (f" {word}" for word in (PROSE + MORE_WORDS).split() if word.isalpha())
        return tuple(dict.fromkeys(words)), ()
    start = prose.tokens[:1] if prose.tokens[0] == more.tokens[0] else ()
    return tuple(dict.fromkeys(prose.tokens[1:] + more.tokens[1:])), start
