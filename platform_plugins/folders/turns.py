"""Finds the token with which a chat template ends the assistant's turn."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

_THOUGHT, _ANSWER = "Thought of a probe", "Answer of a probe"
_QUESTION = {"role": "user", "content": "Question"}
_REPLY = {
    "role": "assistant",
    "content": _ANSWER,
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT),
}


@dataclass(frozen=True)
class TurnEnd:
    text: str
    token: int
    markers: frozenset[int]
    """The template's tokens in a prompt, by which a chat is told from plain text."""

    def applies_to(self, prompt: list[int]) -> bool:
        return not (self.markers and self.markers.isdisjoint(prompt))


def unlisted_turn_end(
    tokenizer: Any, template: str, stops: Collection[int]
) -> TurnEnd | None:
    """None if one of `stops` ends the turn, or if no single token does."""
    added = {text: i for text, i in tokenizer.get_added_vocab().items() if text.strip()}
    if not added:
        return None
    marker = re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))))

    def render(*messages: dict[str, str], **options: bool) -> str:
        return tokenizer.apply_chat_template(
            list(messages), chat_template=template, tokenize=False, **options
        )

    before, _, after = render(_QUESTION, _REPLY).partition(_ANSWER)
    closing = list(_leading(marker, after))
    if not after.strip():  # as in GLM, where the next speaker's token ends it
        after = render(_QUESTION, _REPLY, _QUESTION).partition(_ANSWER)[2]
        closing = list(_leading(marker, after))[:1]
    if not closing or any(added[text] in stops for text in closing):
        return None
    if closing[-1] in before.partition(_THOUGHT)[2]:
        return None  # it also ends the reasoning, which the answer has yet to follow
    prompt = render(_QUESTION, add_generation_prompt=True)
    markers = {added[text] for text in marker.findall(prompt)}
    in_any_text = set(tokenizer.encode(_ANSWER))
    return TurnEnd(closing[-1], added[closing[-1]], frozenset(markers - in_any_text))


def _leading(marker: re.Pattern[str], text: str) -> Iterator[str]:
    """The markers with which it begins, up to the first gap."""
    position = len(text) - len(text.lstrip())
    while found := marker.match(text, position):
        yield found[0]
        position = found.end()
