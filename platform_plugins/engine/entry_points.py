"""The two functions that vLLM calls, in every one of its processes.

Neither imports more of vLLM than it must until the version has been checked.
"""

import multiprocessing
from functools import cache

from platform_plugins import envs, reliance
from platform_plugins.engine.compat import unsupported_vllm
from platform_plugins.engine.platforms.selection import select, why_untouched
from platform_plugins.log import get_logger

logger = get_logger(__name__)


def select_platform() -> str | None:
    """The `vllm.platform_plugins` entry."""
    selection = select()
    if selection.refused:
        # vLLM would log an exception raised here, and then serve anyway.
        return "platform_plugins.engine.platforms.refusal.RefusingPlatform"
    return selection.hardware.platform if selection.hardware else None


@cache
def activate() -> None:
    """The `vllm.general_plugins` entry. It is the same on every platform."""
    import vllm.envs

    vllm.envs.environment_variables.update(envs.VARIABLES)
    if select().refused:
        return
    if why := why_untouched() or reliance.broken("core"):
        _warn("leaves vLLM untouched, so the guards are off: %s.", why)
        return
    if why := unsupported_vllm():
        _warn("uses only the parts whose needs still hold: %s.", why)
    reliance.start("core", "platform_plugins.engine.guarding:start")


def _warn(message: str, why: str) -> None:
    if multiprocessing.parent_process() is None:  # once, not once for each worker
        logger.warning(f"vllm-platform-plugins {message}", why)
