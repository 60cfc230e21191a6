"""Runs the checks' requests on a server, over the OpenAI API."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, takewhile
from typing import Any

import httpx

from platform_plugins.checks.asks import Answer, Ask, Check, Generate, T, Tokens

TIMEOUT = httpx.Timeout(600, connect=10)
# A model's generation_config.json can give each of these another default.
GREEDY = {
    "temperature": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}


class CannotTell(Exception):
    """The server gave no answer to judge."""


class Declined(CannotTell):
    """It does not take this kind of request."""


class Failed(Exception):
    """It took a request, and could not answer."""


class Endpoint:
    def __init__(self, client: httpx.Client, model: str | None = None) -> None:
        self._client = client
        cards = self.request("GET", "v1/models").get("data") or []
        cards = [card for card in cards if model in (None, card["id"])]
        if not cards:
            raise CannotTell(f"It serves no model{f' called {model!r}' * bool(model)}.")
        self.model: str = cards[0]["id"]
        self.max_length: int | None = cards[0].get("max_model_len")

    def request(self, method: str, path: str, /, **body: Any) -> Any:
        try:
            reply = self._client.request(method, path, json=body or None)
        except httpx.HTTPError as error:
            raise CannotTell(f"/{path} gave no answer: {error!r}.") from error
        if reply.is_success and "json" in reply.headers.get("content-type", ""):
            return reply.json()
        said = f"/{path} answers HTTP {reply.status_code}: {_message(reply)}"
        if reply.status_code in (401, 403):
            raise CannotTell(f"{said} Give its key with --api-key.")
        # That is how stock vLLM reports a logprob of NaN.
        if "not JSON compliant" in said:
            raise Failed("Its logits are not finite.")
        if reply.status_code == 500 and method == "POST":
            raise Failed(said)
        raise (Declined if reply.status_code in (400, 404, 405, 501) else CannotTell)(
            said
        )

    def post(self, path: str, **body: Any) -> Any:
        return self.request("POST", f"v1/{path}", model=self.model, **body)

    def run(self, check: Check[T]) -> T:
        answers: Any = None
        with ThreadPoolExecutor() as pool:
            while True:
                try:
                    asks = check.send(answers)
                except StopIteration as end:
                    return end.value
                answers = list(pool.map(self.answer, asks))

    def read(self, prompt: str | list[Any]) -> Answer:
        """The prompt as the server splits it. The first token has no logprob."""
        whole, usage = self._complete(prompt, max_tokens=1, echo=True)
        return _rows(whole, 0, usage["prompt_tokens"])

    def answer(self, ask: Ask) -> Answer:
        is_text = isinstance(ask.prompt[0], str)
        prompt = _text(ask.prompt) if is_text else list(ask.prompt)
        try:
            if isinstance(ask, Generate):
                return self._complete(prompt, max_tokens=ask.count, ignore_eos=True)[0]
            whole = self.read(prompt)
        except Failed as failure:
            return Answer(failure=str(failure))
        start, count = len(whole.tokens) - ask.count, ask.count
        if is_text:
            start, count = _align(whole.tokens, ask.prompt[-ask.count :])
        return _rows(whole, start, start + count)

    def _complete(self, prompt: Any, **body: Any) -> tuple[Answer, Any]:
        body |= {"prompt": prompt, "logprobs": 1, "return_tokens_as_token_ids": True}
        reply = self.post("completions", **GREEDY, **body)
        if not (found := reply["choices"][0].get("logprobs")):
            raise CannotTell("It returns no logprobs.")
        ids = [re.fullmatch(r"token_id:(\d+)", token) for token in found["tokens"]]
        tokens = [int(m[1]) for m in ids if m] if all(ids) else found["tokens"]
        logprobs = [_number(value) for value in found["token_logprobs"]]
        best = [
            max(map(_number, (row or {0: None}).values()))
            for row in found["top_logprobs"]
        ]
        return Answer(tuple(tokens), tuple(logprobs), tuple(best)), reply["usage"]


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
