"""The model against itself: decoding, and a cached prefix, against a fresh prefill."""

import itertools
import math
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from platform_plugins.checks.asks import Answer, Check, Generate, Score, Tokens


@dataclass(frozen=True)
class Size:
    """A trial's tokens after its prompt, in their order."""

    decoded: int
    quoted: int
    continued: int

    @property
    def compared(self) -> int:
        return self.decoded + self.quoted + self.continued


FULL, BRIEF = Size(20, 12, 8), Size(3, 2, 2)
EXTRA_TOKENS = 3
ADDED = FULL.compared + EXTRA_TOKENS + 1
"""The most that a trial adds to its prompt."""
REPEATS, _TRIES = 3, 5
_MOST_VOID_TRIES, _FEWEST_COMPARED = 10, 3
_MOST_ROUNDS = 3
TIMES_NOISE = 5
# On SmolLM2, a float8 cache's gap after a hit is up to 8 times decoding's, and a wrong
# block's 60 times or more.
_TIMES_DECODING = 20
# Word salad has a gap of 3 nats a token and more, which a limit past this may hide.
COARSEST_LIMIT = 2.0
# A greedy token is the likeliest of its own row, but for ties.
_TIE = 0.1


@dataclass(frozen=True)
class Trial:
    """Each gap is a mean, in nats a token."""

    length: int
    decoding: float = 0
    cached: float = 0
    """Of the tokens that follow a hit in the prefix cache."""
    not_greedy: int = 0
    """How many greedy tokens were not the likeliest."""
    failure: str | None = None
    limit: float = math.inf
    """The largest gap that rounding explains."""
    is_void: bool = False
    """Its answer came as text, which was split into other tokens for the prefill."""

    @property
    def gap(self) -> float:
        return max(self.decoding, self.cached)

    @property
    def shows_nothing(self) -> bool:
        """A symptom counts, however few tokens were compared."""
        return self.is_void and not self.symptom

    @property
    def hints_at_cache(self) -> bool:
        """A bad hit shows faintly where the model happens to need no earlier block."""
        return self.cached > TIMES_NOISE * max(self.decoding, self.limit / 50)

    @property
    def symptom(self) -> str | None:
        if self.failure:
            return "failure"
        if self.not_greedy:
            return "not_greedy"
        if self.decoding > self.limit:
            return "decoding"
        if self.cached > self.limit:
            return "cached"
        return None

    def is_wrong_past(self, gap: float) -> bool:
        """`gap` allows for a cache that rounds coarsely, which decoding would show."""
        if self.symptom == "cached" and self.cached > _TIMES_DECODING * self.decoding:
            return True
        return bool(self.failure or self.not_greedy) or self.gap > gap

    def __str__(self) -> str:
        start = f"With a prompt of {self.length:,} tokens,"
        if self.failure:
            return f"{start} the model fails. {self.failure}"
        if self.not_greedy:
            return f"{start} greedy decoding emits tokens that are not the likeliest."
        is_cached = self.symptom == "cached"
        what = "output after a cached prefix" if is_cached else "decoding"
        return (
            f"{start} {what} differs from a fresh prefill of the same tokens by "
            f"{self.cached if is_cached else self.decoding:.2f} nats a token, where "
            f"rounding explains {self.limit:.2f}."
        )


@dataclass(frozen=True)
class Standard:
    floor: float
    """No smaller gap is ever wrong. A larger one is held against the model's noise."""
    is_greedy: bool = True
    """False where the server is free to choose a token that is not the likeliest."""


def trial(
    prompts: Sequence[Tokens], standard: Standard, size: Size = FULL
) -> Check[Trial]:
    """The prompts are decoded together and scored alone. Returns the worst.

    The first also goes on alone, from its cached prefix.
    """
    salt = uuid.uuid4().hex
    answers = yield [Generate(prompt, size.decoded, salt) for prompt in prompts]
    # Left alone, a model may go round in circles, for which it needs no earlier block.
    quote = prompts[0][len(prompts[0]) * 3 // 8 :][: size.quoted]
    return (yield from follow_up(prompts, answers, salt, standard, quote, size))


def follow_up(
    prompts: Sequence[Tokens],
    answers: Sequence[Answer],
    salt: str | None,
    standard: Standard,
    quote: Tokens = (),
    size: Size = FULL,
) -> Check[Trial]:
    """The rest of a trial, for greedy answers that were given earlier.

    `quote` is a piece of the first prompt, which the model is led to go on copying.
    """
    if failure := _failure(answers):
        return Trial(len(prompts[0]), failure=failure)
    text = prompts[0] + answers[0].tokens + quote
    (continuation,) = yield [Generate(text, size.continued, salt)]
    trials = []
    for prompt, answer in zip(prompts, answers, strict=True):
        trials.append(
            (yield from _compare(prompt, answer, quote, continuation, standard))
        )
        quote, continuation = (), Answer()
    return max(trials, key=lambda t: (t.symptom is not None, t.gap))


def repeated(attempt: Callable[[int], Check[Trial]]) -> Check[dict[int, Trial]]:
    """The wrong trials by their numbers, if enough were. Otherwise one right trial, or
    a void one if too few showed anything."""
    wrong: dict[int, Trial] = {}
    num_right = 0
    for number in range(_TRIES + _MOST_VOID_TRIES):
        if (found := (yield from attempt(number))).shows_nothing:
            continue
        if found.symptom:
            wrong[number] = found
        else:
            num_right += 1
        if len(wrong) == REPEATS:
            return wrong
        if not (wrong or found.hints_at_cache) or num_right > _TRIES - REPEATS:
            return {number: found}
    return {number: Trial(found.length, is_void=True)}


def typical(attempt: Callable[[int], Check[Trial]], sure_gap: float) -> Check[Trial]:
    """As `repeated`, but the median of the wrong trials, since a fault's gap varies
    tenfold with the prompt. It takes more while that median is within `sure_gap`."""
    wrong: list[Trial] = []
    numbers = itertools.count()
    for _ in range(_MOST_ROUNDS):
        trials = yield from repeated(lambda _: attempt(next(numbers)))
        found = first(trials)
        if not found.symptom:
            break
        wrong += trials.values()
        if _median(wrong).is_wrong_past(sure_gap):
            break
    return _median(wrong) if wrong else found


def _median(wrong: list[Trial]) -> Trial:
    """A symptom that is not a gap needs no second opinion."""
    plain = [trial for trial in wrong if trial.failure or trial.not_greedy]
    return plain[0] if plain else sorted(wrong, key=lambda t: t.gap)[len(wrong) // 2]


def first(trials: dict[int, Trial]) -> Trial:
    return next(iter(trials.values()))


def why_unsound(answer: Answer) -> str | None:
    if answer.failure:
        return answer.failure
    if not all(map(math.isfinite, answer.best)) or any(
        map(math.isnan, answer.logprobs)
    ):
        return "Its logits are not finite."
    return None


def _failure(answers: Iterable[Answer]) -> str | None:
    return next(filter(None, map(why_unsound, answers)), None)


def _compare(
    prompt: Tokens,
    answer: Answer,
    quote: Tokens,
    continuation: Answer,
    standard: Standard,
) -> Check[Trial]:
    if failure := _failure([continuation]):
        return Trial(len(prompt), failure=failure)
    new = answer.tokens + quote + continuation.tokens
    (fresh,) = yield [Score(prompt + new, len(new))]
    if failure := _failure([fresh]):
        return Trial(len(prompt), failure=failure)
    found = Trial(
        len(prompt),
        decoding=_gap(answer, fresh, 0, standard),
        cached=_gap(continuation, fresh, len(answer.tokens + quote), standard),
        not_greedy=_count_not_greedy(answer) + _count_not_greedy(continuation)
        if standard.is_greedy
        else 0,
        limit=standard.floor,
        is_void=len(fresh.logprobs) < min(_FEWEST_COMPARED, len(answer.tokens)),
    )
    if found.gap <= found.limit:
        return found
    # More tokens change the kernels' shapes, and show a model that looks ahead.
    longer = prompt + new + prompt[-EXTRA_TOKENS:]
    (perturbed,) = yield [Score(longer, len(longer) - len(prompt), perturbed=True)]
    if failure := _failure([perturbed]):
        return Trial(len(prompt), failure=failure)
    moves = [
        abs(a - b) for a, b in zip(fresh.logprobs, perturbed.logprobs, strict=False)
    ]
    noise = max(_mean(moves), _mean(moves[len(answer.tokens) :]))
    return replace(found, limit=max(found.limit, TIMES_NOISE * noise))


def _gap(answer: Answer, fresh: Answer, start: int, standard: Standard) -> float:
    rows = slice(start, start + len(answer.tokens))
    scores, best = fresh.logprobs[rows], fresh.best[rows]
    moves = [abs(a - b) for a, b in zip(answer.logprobs, scores, strict=False)]
    shortfalls = [a - b for a, b in zip(best, scores, strict=True)]
    return max(_mean(moves), _mean(shortfalls) if standard.is_greedy else 0)


def _count_not_greedy(answer: Answer) -> int:
    return sum(a - b > _TIE for a, b in zip(answer.best, answer.logprobs, strict=True))


def _mean(values: list[float]) -> float:
    return fmean(values) if values else 0
