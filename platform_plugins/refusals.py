"""Refusals, also by code that has no configuration at hand to read our options from.

Only with the guards on do we refuse what vLLM alone would accept.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from platform_plugins.log import get_logger
from platform_plugins.options import OptionError, Options

logger = get_logger(__name__)

_mode = "off"


class Refusal(Exception):
    """Raised on purpose. From a guard's hook, any other exception is a mistake."""


class NeedsGuard(Refusal, OptionError):
    """An option, or the model, needs a guard that is off."""


def follow(options: Options) -> None:
    """These are the options of the engine that this process starts or serves."""
    global _mode
    _mode = options.guards


@contextmanager
def unwrapped() -> Iterator[None]:
    """vLLM's configs are pydantic's, whose error would end the log with a link."""
    try:
        yield
    except ValidationError as error:
        cause = error.errors()[0].get("ctx", {}).get("error")
        if isinstance(cause, Refusal):
            raise cause from cause.__cause__
        raise


def refuse(error: Exception, vllm_accepts: bool = True) -> None:
    """If this returns, the caller goes on as vLLM would."""
    if _mode == "on" or not vllm_accepts:
        raise error
    if _mode == "observe":
        logger.warning("The guards would refuse this. %s", error)
