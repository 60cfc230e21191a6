"""The options under `--additional-config '{"platform_plugins": {...}}'`."""

import difflib
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from platform_plugins.spelling import suggest

CONFIG_KEY = "platform_plugins"


class OptionError(ValueError):
    """An option is misspelt, or has a value that cannot be honoured."""


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    guards: Literal["on", "observe", "off"] = Field(
        default="on",
        description="'observe' logs and counts what the guards would do, and "
        "changes nothing. 'off' turns every guard off.",
    )
    sentinel: bool = Field(
        default=True,
        description="Never emit a token drawn from logits that are NaN, +inf or "
        "all -inf.",
    )

    @property
    def enforcing(self) -> bool:
        return self.guards == "on"

    def runs(self, guard: str) -> bool:
        """Whether the named guard is at work, enforcing or observing."""
        return self.guards != "off" and bool(getattr(self, guard))


def read_options(additional_config: object) -> Options:
    """Our options out of vLLM's `additional_config`, which others share."""
    if not isinstance(additional_config, Mapping):
        return Options()
    _refuse_misspelt_key(additional_config)
    given = additional_config.get(CONFIG_KEY, {})
    if not isinstance(given, Mapping):
        raise OptionError(f"{CONFIG_KEY} must be a JSON object, not {given!r}.")
    try:
        return Options.model_validate(given)
    except ValidationError as error:
        raise OptionError(" ".join(map(_explain, error.errors()))) from None


def _refuse_misspelt_key(additional_config: Mapping[Any, Any]) -> None:
    others = [str(key) for key in additional_config if key != CONFIG_KEY]
    # The cutoff is high because the other keys belong to other plugins.
    if close := difflib.get_close_matches(CONFIG_KEY, others, n=1, cutoff=0.85):
        raise OptionError(
            f"Unknown key {close[0]!r} in additional_config. "
            f"Did you mean {CONFIG_KEY!r}?"
        )


def _explain(problem: Mapping[str, Any]) -> str:
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        hint = suggest(name, Options.model_fields)
        return f"Unknown {CONFIG_KEY} option {name!r}. {hint}"
    reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return f"Bad value {problem['input']!r} for {CONFIG_KEY} option {name!r}: {reason}."
