"""Runs the checks' requests on a server, over the OpenAI API."""

import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, islice, takewhile
from typing import Any

import httpx
from packaging.version import InvalidVersion, Version

from platform_plugins.checks.asks import Answer, Ask, Check, Generate, T, Tokens

TIMEOUT = httpx.Timeout(600, connect=10)
# A model's generation_config.json can give each of these another default.
GREEDY = {
    "temperature": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}
_PASSING, _TRIES, _LONGEST_WAIT = (429, 500, 502, 503, 504), 3, 60
_MOST_AT_ONCE = 16
_DECLINING = (400, 404, 405, 422, 501)
# How the guards' errors speak of a model's numbers.
_WRONG_NUMBERS = (
    r"The model's (logits|pooled output|output) w(as|ere)|The audit finds"
    r"|without its weights"
)


class CannotTell(Exception):
    """The server gave no answer to judge."""


class Declined(CannotTell):
    """It does not take this kind of request."""


class CannotScore(Declined):
    """It answers, without the logprobs that were asked for."""


class Failed(Exception):
    """It took a request, and the model's numbers failed."""


class Endpoint:
    def __init__(self, client: httpx.Client, model: str | None = None) -> None:
        self._client = client
        cards = self.request("GET", "v1/models").get("data") or []
        cards = [card for card in cards if model in (None, card["id"])]
        if not cards:
            raise CannotTell(f"It serves no model{f' called {model!r}' * bool(model)}.")
        self.model: str = cards[0]["id"]
        self.max_length: int | None = cards[0].get("max_model_len")
        self._owner: str = cards[0].get("owned_by", "vllm")

    def request(self, method: str, path: str, /, **body: Any) -> Any:
        for tries_left in reversed(range(_TRIES)):
            reply = self._send(method, path, body or None)
            if reply.is_success and "json" in reply.headers.get("content-type", ""):
                return reply.json()
            error = _error(path, reply)
            may_pass = type(error) is CannotTell and reply.status_code in _PASSING
            if not (may_pass and tries_left):
                break
            wait = reply.headers.get("retry-after", "")
            time.sleep(min(int(wait), _LONGEST_WAIT) if wait.isdecimal() else 1)
        raise error

    def _send(
        self, method: str, path: str, body: Any, **options: Any
    ) -> httpx.Response:
        try:
            return self._client.request(method, path, json=body, **options)
        except httpx.HTTPError as error:
            raise CannotTell(f"/{path} gave no answer: {error!r}.") from error

    def metrics(self) -> str:
        reply = self._send("GET", "metrics", None)
        return reply.text if reply.is_success else ""

    def may_die_on_scoring_a_cached_prefix(self) -> bool:
        """vLLM's V0 engine does, which 0.11 removed."""
        try:
            version = Version(self.request("GET", "version")["version"])
        except (CannotTell, InvalidVersion, KeyError):
            version = None
        if self._owner != "vllm":
            return False
        if version and version >= Version("0.2"):  # a build without tags is 0.1.dev
            return version < Version("0.11")
        # Behind a proxy that hides its version. This field came with 0.10.2.
        body = {"prompt": "Hello", "max_tokens": 1, "return_token_ids": True}
        try:
            return not self.post("completions", **body)["choices"][0].get("token_ids")
        except Declined:
            return True

    def post(self, path: str, **body: Any) -> Any:
        return self.request("POST", f"v1/{path}", model=self.model, **body)

    def run(self, check: Check[T]) -> T:
        answers: Any = None
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            while True:
                try:
                    asks = check.send(answers)
                except StopIteration as end:
                    return end.value
                answers = list(pool.map(self.answer, asks))

    def read(
        self, prompt: str | list[Any], likeliest: int = 1
    ) -> tuple[Answer, list[list[float]]]:
        """The prompt as the server splits it, and each token's likeliest logprobs.

        The first token has none.
        """
        reply = self._complete(prompt, max_tokens=1, echo=True, logprobs=likeliest)
        whole, rows = _parse(reply["choices"][0])
        count = reply["usage"]["prompt_tokens"]
        if len(whole.tokens) < count:
            raise CannotScore("It ignores echo.")
        return _rows(whole, 0, count), rows[:count]

    def generate(self, ask: Generate) -> Answer:
        body = {"max_tokens": ask.count, "ignore_eos": True, "logprobs": 1}
        return _parse(self._complete(_prompt(ask), **body)["choices"][0])[0]

    def write(self, ask: Generate) -> str:
        return self._complete(_prompt(ask), max_tokens=ask.count)["choices"][0]["text"]

    def cancel(self, ask: Generate, num_events: int) -> None:
        """Hangs up on a stream after that many of its events."""
        body = {"model": self.model, "prompt": _prompt(ask), "max_tokens": ask.count}
        body |= {"stream": True, "ignore_eos": True}
        try:
            with self._client.stream("POST", "v1/completions", json=body) as reply:
                list(islice(filter(None, reply.iter_lines()), num_events))
        except httpx.HTTPError as error:
            raise CannotTell(f"A stream gave no answer: {error!r}.") from error

    def answer(self, ask: Ask) -> Answer:
        try:
            if isinstance(ask, Generate):
                return self.generate(ask)
            whole, _ = self.read(_prompt(ask))
        except Failed as failure:
            return Answer(failure=str(failure))
        start, count = len(whole.tokens) - ask.count, ask.count
        if isinstance(ask.prompt[0], str):
            start, count = _align(whole.tokens, ask.prompt[-ask.count :])
        return _rows(whole, start, start + count)

    def _complete(self, prompt: Any, **body: Any) -> Any:
        body |= {"prompt": prompt, "return_tokens_as_token_ids": True}
        return self.post("completions", **GREEDY, **body)


def _error(path: str, reply: httpx.Response) -> Exception:
    said = f"/{path} answers HTTP {reply.status_code}: {_message(reply)}"
    if reply.status_code in (401, 403):
        return CannotTell(f"{said} Give its key with --api-key.")
    # That is how stock vLLM reports a logprob of NaN.
    if "not JSON compliant" in said:
        return Failed("Its logits are not finite.")
    # Any other 500 may be a proxy's, or have nothing to do with the model.
    if reply.status_code in (500, 503) and re.search(_WRONG_NUMBERS, said):
        return Failed(said)
    return Declined(said) if reply.status_code in _DECLINING else CannotTell(said)


def _parse(choice: Any) -> tuple[Answer, list[list[float]]]:
    if not (found := choice.get("logprobs")):
        raise CannotScore("It returns no logprobs.")
    if "content" in found:  # llama-server has a chat's layout here too
        tokens = [row["token"] for row in found["content"]]
        chosen = [row["logprob"] for row in found["content"]]
        rows = [[x["logprob"] for x in row["top_logprobs"]] for row in found["content"]]
    else:
        tokens, chosen = found["tokens"], found["token_logprobs"]
        rows = [list((row or {}).values()) for row in found["top_logprobs"]]
    ids = [re.fullmatch(r"token_id:(\d+)", token) for token in tokens]
    tokens = [int(match[1]) for match in ids if match] if all(ids) else tokens
    rows = [list(map(_number, row)) for row in rows]
    best = (max(row, default=math.nan) for row in rows)
    return Answer(tuple(tokens), tuple(map(_number, chosen)), tuple(best)), rows


def _prompt(ask: Ask) -> str | list[Any]:
    return _text(ask.prompt) if isinstance(ask.prompt[0], str) else list(ask.prompt)


def _rows(answer: Answer, start: int, end: int) -> Answer:
    rows = slice(start, end)
    return Answer(answer.tokens[rows], answer.logprobs[rows], answer.best[rows])


def _text(tokens: Tokens) -> str:
    return "".join(map(str, tokens))


def _align(found: Tokens, wanted: Tokens) -> tuple[int, int]:
    """Text can be split anew. Where `wanted` starts, and how far it is the same."""
    lengths = accumulate(len(str(token)) for token in reversed(found))
    size = len(_text(wanted))
    start = len(found) - 1 - sum(length < size for length in lengths)
    pairs = zip(found[start:], wanted, strict=False)
    return start, len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _number(value: float | None) -> float:
    return math.nan if value is None else value


def _message(reply: httpx.Response) -> str:
    try:
        body = reply.json()
        message = body.get("error", body)["message"]
    except (AttributeError, KeyError, TypeError, ValueError):
        message = reply.text[:200]
    return " ".join(str(message).split()).rstrip(".") + "."
