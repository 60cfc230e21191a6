"""Asks a server questions, the user's own among them."""

import math
from dataclasses import dataclass
from typing import Any

from platform_plugins.cli.doctor import causes
from platform_plugins.cli.doctor.report import Finding
from platform_plugins.cli.endpoint import GREEDY, Declined, Endpoint, Failed

_QUESTIONS = {
    "What is the capital of France? Answer in one word.": "paris",
    "What is 2 + 2? Answer with the number alone.": "4",
    "Say hello, and nothing else.": "hello",
}
_CHAT_TOKENS, _PROMPT_TOKENS = 400, 64
_RUN = 24


@dataclass(frozen=True)
class Reply:
    text: str
    has_ended: bool
    has_thought: bool
    logprobs: list[float | None]


def check_chat(server: Endpoint) -> tuple[Finding, bool]:
    """Also whether its answer was the right one."""
    name = "a chat ends"
    for question, expected in _QUESTIONS.items():
        try:
            reply = _chat(server, question, _CHAT_TOKENS)
        except Declined as why:
            return Finding(name, "skipped", str(why)), False
        if reply.has_ended:
            finding = Finding(name, "right", "It answers a question, and stops.")
            return finding, expected in reply.text.lower()
    # A reasoning model may need more room, unless it is going round in circles.
    words = reply.text.split()
    is_open = reply.has_thought and len(set(words)) > len(words) / 5
    detail = "None of three short answers came to an end."
    return Finding(
        name, "unsure" if is_open else "wrong", detail, causes.ENDLESS
    ), False


def check_prompt(server: Endpoint, prompt: str) -> tuple[Finding, str | None]:
    """Also the answer. NaN can give "!!!!", an empty answer, or one cut short."""
    name = "your prompt"
    try:
        reply = _answer(server, prompt)
    except Failed as failure:
        detail = f"It fails on your prompt. {failure}"
        return Finding(name, "wrong", detail, causes.of(failure)), None
    last = reply.logprobs[-_RUN:]
    if any(value is None or not math.isfinite(value) for value in reply.logprobs):
        detail, cause = "Its logits are not finite on your prompt.", causes.NOT_FINITE
    elif (
        len(last) == _RUN
        and len(set(last)) == 1
        and (last[0] or 0) < causes.FLAT_LOGPROB
    ):
        detail, cause = "Its logits are all equal on your prompt.", causes.NOT_FINITE
    elif not reply.logprobs and _ends_in_a_run(reply.text, prompt):
        detail = f"Its answer to your prompt ends in nothing but {reply.text[-1]!r}."
        cause = causes.NOT_FINITE
    else:
        return Finding(name, "right", "Its answer shows no sign of NaN."), reply.text
    return Finding(name, "wrong", detail, cause), reply.text


def _ends_in_a_run(text: str, prompt: str) -> bool:
    run = text[-1:] * _RUN
    return bool(run) and text.endswith(run) and run[: _RUN // 4] not in prompt


def _answer(server: Endpoint, prompt: str) -> Reply:
    """With logprobs if it gives them, since only they show a NaN for certain."""
    ways: list[tuple[Any, dict[str, Any]]] = [
        (_chat, {"logprobs": True}),
        (_chat, {}),
        (_complete, {"logprobs": 1}),
    ]
    for ask, fields in ways:
        try:
            return ask(server, prompt, _PROMPT_TOKENS, **fields)
        except Declined:
            continue
    return _complete(server, prompt, _PROMPT_TOKENS)


def _chat(server: Endpoint, question: str, most: int, **fields: Any) -> Reply:
    messages = [{"role": "user", "content": question}]
    most = min(most, (server.max_length or 2 * most) // 2)
    body = {"messages": messages, "max_tokens": most, **GREEDY, **fields}
    choice = server.post("chat/completions", **body)["choices"][0]
    said = choice["message"]
    thought = said.get("reasoning") or said.get("reasoning_content") or ""
    text = said.get("content") or thought
    has_thought = bool(thought) or "think>" in text
    return Reply(
        text, choice["finish_reason"] == "stop", has_thought, _logprobs(choice)
    )


def _complete(server: Endpoint, prompt: str, most: int, **fields: Any) -> Reply:
    body = {"prompt": prompt, "max_tokens": most, **GREEDY, **fields}
    choice = server.post("completions", **body)["choices"][0]
    has_ended = choice["finish_reason"] == "stop"
    return Reply(choice["text"], has_ended, False, _logprobs(choice))


def _logprobs(choice: Any) -> list[float | None]:
    found = choice.get("logprobs") or {}
    rows = found.get("content") or []
    return found.get("token_logprobs") or [row["logprob"] for row in rows]
