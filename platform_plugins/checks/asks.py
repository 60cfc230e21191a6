"""What a check asks of a model, and what it is told."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Tokens: TypeAlias = tuple[int | str, ...]
"""Ids, or their text where a server tells no ids."""


@dataclass(frozen=True)
class Generate:
    """Greedily, and past any end-of-sequence token."""

    prompt: Tokens
    count: int
    salt: str | None = None
    """Of the prefix cache."""


@dataclass(frozen=True)
class Score:
    """The prompt's last tokens, in a prefill that reads no cached prefix."""

    prompt: Tokens
    count: int
    perturbed: bool = False
    """With other rounding errors, by whatever means there are."""
    cached: int = 0
    """Or it reads up to this many tokens, as the request in question did."""


@dataclass(frozen=True)
class Answer:
    tokens: Tokens = ()
    logprobs: tuple[float, ...] = ()
    best: tuple[float, ...] = ()
    """At each position, the logprob of the likeliest token."""
    failure: str | None = None
    """A sentence on why the model's numbers failed."""


Ask: TypeAlias = Generate | Score
Check: TypeAlias = Generator[list[Ask], list[Answer], T]
"""The requests of one list run together."""
