"""Examines a running server from outside."""

import math
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean

from platform_plugins.checks import agreement
from platform_plugins.checks.agreement import ADDED, Standard, Trial, typical
from platform_plugins.checks.asks import Answer, Check, Generate, Tokens
from platform_plugins.checks.copying import SHORTEST, copying
from platform_plugins.checks.prompts import MORE_WORDS, PROSE, shuffled
from platform_plugins.cli.doctor import causes
from platform_plugins.cli.doctor.report import Finding, Report
from platform_plugins.cli.endpoint import GREEDY, CannotTell, Declined, Endpoint, Failed

# The dtype is unknown. Between these two, a float8 cache could be the reason.
_STANDARD, _SURELY_WRONG = Standard(floor=0.25), 0.5
_BATCH = 4
# On the doctor's text, small working models score in the tens.
_SUSPECT_PERPLEXITY = 300
_QUESTIONS = {
    "What is the capital of France? Answer in one word.": "paris",
    "What is 2 + 2? Answer with the number alone.": "4",
    "Say hello, and nothing else.": "hello",
}
_CHAT_TOKENS = 400


class Checkup:
    def __init__(
        self, server: Endpoint, report: Report, progress: Callable[[str], None]
    ) -> None:
        self._server, self._report, self._progress = server, report, progress
        self._add = report.checks.append
        # New prompts each time, or a second run would start from the first one's cache.
        self._seed = secrets.token_hex()
        self._words: Tokens = ()
        self._chats_sensibly = False
        self.prose = Answer()

    def run(self, prompt: str | None, max_length: int) -> None:
        self._progress("Asking for plain output")
        try:
            try:
                self._check_numbers()
            except Declined as why:
                return self._check_embeddings(prompt, why)
            if prompt:
                self._progress("Answering the prompt")
                self._report.answer = self._reply(prompt)
            self._progress("Chatting")
            self._check_chat()
            longest = min(max_length, self._server.max_length or max_length) - ADDED
            if isinstance(self._words[0], str):  # text can be split into more tokens
                longest = longest * 3 // 4
            lengths = [
                n for n in (74, 266, 1034, 4106, 16394, 65546) if n < longest / 1.5
            ]
            self._check_agreement([*lengths, longest])
            self._check_weights([n for n in (*lengths, longest) if n >= SHORTEST])
        except Failed as failure:
            self._add(
                Finding("finite output", "wrong", str(failure), causes.of(failure))
            )

    def _check_numbers(self) -> None:
        self.prose = self._server.read(PROSE)
        tokens = self.prose.tokens[1:] + self._server.read(MORE_WORDS).tokens[1:]
        if isinstance(tokens[0], str):
            tokens = tuple(f" {w}" for w in (PROSE + MORE_WORDS).split() if w.isalpha())
        self._words = tuple(dict.fromkeys(tokens))
        answer = self._server.answer(Generate(tokens[:16], 8))
        if failure := agreement.why_unsound(answer):
            raise Failed(failure)
        if len(set(answer.logprobs)) == 1 and answer.logprobs[0] < -5:
            raise Failed(causes.FLAT)
        self._add(
            Finding("finite output", "right", "Its logits are finite, and differ.")
        )

    def _reply(self, prompt: str) -> str:
        try:
            text = self._chat(prompt, 64)[0]
        except Declined:
            body = {"prompt": prompt, "max_tokens": 64, **GREEDY}
            text = self._server.post("completions", **body)["choices"][0]["text"]
        if len(text) > 32 and len(set(text)) == 1 and text[0] not in prompt:
            detail = f"It answers your prompt with nothing but {text[0]!r}."
            self._add(Finding("your prompt", "wrong", detail, causes.NOT_FINITE))
        return text

    def _chat(self, question: str, most: int) -> tuple[str, bool, bool]:
        """The text, whether it ended, and whether the model reasons first."""
        messages = [{"role": "user", "content": question}]
        most = min(most, (self._server.max_length or 2 * most) // 2)
        body = {"messages": messages, "max_tokens": most, **GREEDY}
        choice = self._server.post("chat/completions", **body)["choices"][0]
        said = choice["message"]
        thought = said.get("reasoning") or said.get("reasoning_content") or ""
        text = said.get("content") or thought
        return (
            text,
            choice["finish_reason"] == "stop",
            bool(thought) or "think>" in text,
        )

    def _check_chat(self) -> None:
        finding = partial(Finding, "a chat ends")
        for question, expected in _QUESTIONS.items():
            try:
                text, has_ended, has_thought = self._chat(question, _CHAT_TOKENS)
            except Declined as why:
                return self._add(finding("skipped", str(why)))
            if has_ended:
                self._chats_sensibly = expected in text.lower()
                return self._add(finding("right", "It answers a question, and stops."))
        # A reasoning model may need more room, unless it is going round in circles.
        is_open = has_thought and len(set(text.split())) > len(text.split()) / 5
        detail = "None of three short answers came to an end."
        self._add(finding("unsure" if is_open else "wrong", detail, causes.ENDLESS))

    def _check_agreement(self, lengths: list[int]) -> None:
        trials: list[Trial] = []
        for length in lengths:
            self._progress(f"Decoding against prefill, at {length:,} tokens")
            trials.append(self._agreement(length, 1))
            self._report.gaps.append((length, trials[-1].decoding, trials[-1].cached))
            if trials[-1].symptom or trials[-1].shows_nothing:
                break
        last = trials[-1]
        if last.failure:
            raise Failed(str(last))
        if last.shows_nothing:
            detail = (
                f"At {last.length:,} tokens, its answers do not split into the same "
                "tokens again, and it tells no ids."
            )
            cause = causes.DISAGREEMENTS["decoding"]
            return self._add(
                Finding("decoding against prefill", "unsure", detail, cause)
            )
        gap = max(trial.decoding for trial in trials)
        if last.symptom in ("decoding", "not_greedy"):
            return self._judge("decoding against prefill", last, last.symptom, gap)
        self._judge("decoding against prefill", Trial(last.length), "decoding", gap)
        gap = max(trial.cached for trial in trials)
        self._judge("cached against fresh", last, "cached", gap)
        if not last.symptom:
            self._progress("Alone against batched")
            together = self._agreement(lengths[0], _BATCH)
            if not together.shows_nothing:
                self._judge("alone against batched", together, "batched", together.gap)

    def _agreement(self, length: int, batch: int) -> Trial:
        def attempt(number: int) -> Check[Trial]:
            seeds = [(self._seed, number, batch, index) for index in range(batch)]
            prompts = [shuffled(self._words, length, seed) for seed in seeds]
            return agreement.trial(prompts, _STANDARD)

        return self._server.run(typical(attempt, _SURELY_WRONG))

    def _judge(self, name: str, trial: Trial, kind: str, gap: float) -> None:
        if not trial.symptom:
            detail = (
                f"At most {gap:.3f} nats a token apart, up to {trial.length:,} tokens."
            )
            return self._add(Finding(name, "right", detail))
        detail = f"{trial}{' That happens only in a batch.' * (kind == 'batched')}"
        result = "wrong" if trial.is_wrong_past(_SURELY_WRONG) else "unsure"
        self._add(Finding(name, result, detail, causes.DISAGREEMENTS[kind]))

    def _check_weights(self, lengths: list[int]) -> None:
        scores = self.prose.logprobs[1:]
        if max(scores) > 0.01:
            detail = "It returns logits, where this needs logprobs."
            return self._add(Finding("copying", "skipped", detail))
        perplexity = self._report.perplexity = math.exp(min(-fmean(scores), 700))
        detail = f"Its perplexity on plain English is {perplexity:,.1f}."
        prose = Finding("plain English", "right", detail)
        if not perplexity <= _SUSPECT_PERPLEXITY:
            detail = f"Its output is finite but looks wrong. {detail}"
            prose = Finding(prose.name, "wrong", detail, causes.WEIGHTS)
        # Some chat models are poor at anything but a chat.
        for found in (prose, self._copying(lengths)):
            is_excused = found.result == "wrong" and self._chats_sensibly
            self._add(replace(found, result="unsure") if is_excused else found)

    def _copying(self, lengths: list[int]) -> Finding:
        if not lengths or len(self._words) <= SHORTEST // 2:
            return Finding(
                "copying", "skipped", "Its prompts or its words are too few."
            )
        for length in lengths:
            self._progress(f"Copying, at {length:,} tokens")
            for number in range(agreement.REPEATS):
                found = self._server.run(
                    copying(self._words, length, (self._seed, number))
                )
                if found.copies_near and found.copies_far:
                    break
            if found.failure:
                raise Failed(f"With a prompt of {length:,} tokens: {found.failure}")
            self._report.copying.append((length, found.unseen, found.near, found.far))
            if not found.copies_near:
                detail = (
                    f"Its output is finite but looks wrong. At {length:,} tokens it "
                    f"cannot copy words that it has just seen: its loss is "
                    f"{found.near:.1f}, against {found.unseen:.1f} on new words."
                )
                cause = causes.WEIGHTS if length == lengths[0] else causes.LENGTH
                return Finding("copying", "wrong", detail, cause)
            if not found.copies_far:
                detail = f"It cannot copy words from {length:,} tokens back."
                return Finding("copying", "unsure", detail, causes.LENGTH)
        return Finding("copying", "right", f"It copies across {lengths[-1]:,} tokens.")

    def _check_embeddings(self, prompt: str | None, why_no_text: Declined) -> None:
        def embed(*texts: str) -> list[list[float]]:
            data = self._server.post("embeddings", input=texts, encoding_format="float")
            vectors = [item["embedding"] for item in data["data"]]
            if not all(x is not None and math.isfinite(x) for v in vectors for x in v):
                raise Failed("Its embeddings are not finite.")
            return vectors

        try:
            (alone,) = embed(PROSE)
        except Declined:
            raise CannotTell(
                f"It neither completes nor embeds: {why_no_text}"
            ) from None
        other, batched, *_ = embed(MORE_WORDS, PROSE, *filter(None, [prompt]))
        if other == batched:
            raise Failed(causes.FLAT_EMBEDDINGS)
        self._add(
            Finding("finite output", "right", "Its embeddings are finite, and differ.")
        )
        share = math.dist(alone, batched) / math.dist(other, batched)
        detail = f"A text moves in a batch by {share:.1%} of its distance from another."
        result = "right" if share < _SURELY_WRONG else "wrong"
        cause = causes.DISAGREEMENTS["batched"] * (result == "wrong")
        self._add(Finding("alone against batched", result, detail, cause))
