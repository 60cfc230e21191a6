"""The two functions that vLLM calls, in every one of its processes.

Neither imports more of vLLM than it must until the version has been checked.
"""

import multiprocessing
from functools import cache

from platform_plugins import envs
from platform_plugins.engine.selection import select
from platform_plugins.log import get_logger

logger = get_logger(__name__)


def select_platform() -> str | None:
    """The `vllm.platform_plugins` entry."""
    selection = select()
    if selection.refused:
        # vLLM would log an exception raised here, and then serve anyway.
        return "platform_plugins.engine.refusal.RefusingPlatform"
    return selection.hardware.platform if selection.hardware else None


@cache
def activate() -> None:
    """The `vllm.general_plugins` entry."""
    import vllm.envs
    from vllm.platforms import current_platform

    vllm.envs.environment_variables.update(envs.VARIABLES)
    selection = select()
    if selection.refused:
        return
    if selection.hardware is None:
        _warn_guards_off(selection.reason)
        return

    from platform_plugins.engine.platform import PluginPlatform

    if isinstance(current_platform, PluginPlatform):
        current_platform.activate()
    else:
        _warn_guards_off(f"{type(current_platform).__name__} is not a PluginPlatform")


def _warn_guards_off(reason: str) -> None:
    if multiprocessing.parent_process() is None:  # once, not once for each worker
        logger.warning(
            "vllm-platform-plugins leaves vLLM untouched, so the guards are off: %s.",
            reason,
        )
