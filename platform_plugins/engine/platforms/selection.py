"""Decides which hardware, if any, this process runs on."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points

from platform_plugins import envs
from platform_plugins.engine.compat import is_newer_vllm, unsupported_vllm
from platform_plugins.hardware import Detection, Hardware, Presence, discover
from platform_plugins.log import get_logger
from platform_plugins.spelling import suggest

logger = get_logger(__name__)

ENTRY_POINT_NAME = "platform_plugins"
_VERDICT = "PLATFORM_PLUGINS_UNFIT"  # so that workers need not check again


@dataclass(frozen=True)
class Selection:
    reason: str
    hardware: Hardware | None = None
    """None leaves the machine to another platform, unless `refused`."""
    refused: bool = False
    """vLLM must stop, with `reason` as its error."""


def why_untouched() -> str | None:
    if envs.requested_hardware() == "none":
        return f"{envs.HARDWARE} is none"
    return None if is_newer_vllm() else unsupported_vllm()


@cache
def select() -> Selection:
    if reason := why_untouched():
        return Selection(reason)
    if os.environ.get("VLLM_TARGET_DEVICE", "").lower() == "cpu":
        return Selection("VLLM_TARGET_DEVICE=cpu makes vLLM skip platform plugins")
    requested = envs.requested_hardware()
    chosen = _by_name(requested) if requested else _by_detection()
    if chosen.hardware and is_newer_vllm() and (why := _why_unfit(chosen.hardware)):
        return Selection(f"our {chosen.hardware.name} platform steps aside: {why}")
    return chosen


def _why_unfit(hardware: Hardware) -> str:
    """In another process, since vLLM cannot import its modules while it asks us."""
    if _VERDICT not in os.environ:
        command = [sys.executable, "-m", f"{__package__}.fitness"]
        env = os.environ | {_VERDICT: "", envs.HARDWARE: hardware.name}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        why = done.stderr.strip().rpartition("\n")[2] or "its check crashed"
        os.environ[_VERDICT] = why if done.returncode else ""
    return os.environ[_VERDICT]


def detect(hardware: Hardware) -> Detection:
    try:
        return hardware.detect()
    except Exception as error:
        logger.exception("Detection of %s hardware failed.", hardware.name)
        return Detection(Presence.ABSENT, f"detection failed: {error!r}")


def _by_name(name: str) -> Selection:
    installed = discover()
    if name not in installed:
        hint = suggest(name, [*installed, "none"])
        return Selection(f"{envs.HARDWARE} is {name!r}. {hint}", refused=True)
    detection = detect(installed[name])
    if detection.presence is not Presence.USABLE:
        logger.warning("%s is %s, though: %s", envs.HARDWARE, name, detection.reason)
    return Selection(f"{envs.HARDWARE} is {name}", installed[name])


def _by_detection() -> Selection:
    # vLLM stops if two platform plugins are active, so theirs always wins.
    if plugin := _first_claim(_other_platform_plugins()):
        return Selection(f"the platform plugin {plugin!r} claims this machine")

    found = [(hardware, detect(hardware)) for hardware in discover().values()]
    usable = [pair for pair in found if pair[1].presence is Presence.USABLE]
    for hardware, detection in usable:
        if not hardware.last_resort:
            return Selection(detection.reason, hardware)

    from vllm.platforms import builtin_platform_plugins

    unusable = {h.name: d.reason for h, d in found if d.presence is Presence.UNUSABLE}
    # vLLM would claim a card whose driver is too old, and fail later with no cure.
    builtins = {n: f for n, f in builtin_platform_plugins.items() if n not in unusable}
    if builtin := _first_claim(builtins):
        return Selection(f"vLLM's own {builtin} platform claims this machine")
    if unusable:
        escape = f"To serve from the CPU instead, set {envs.HARDWARE}=cpu."
        return Selection(" ".join([*unusable.values(), escape]), refused=True)
    if usable:
        hardware, detection = usable[0]
        return Selection(f"no accelerator was found; {detection.reason}", hardware)
    return Selection("no supported hardware was found")


def _other_platform_plugins() -> dict[str, Callable[[], object]]:
    from vllm.envs import VLLM_PLUGINS

    return {
        entry.name: lambda entry=entry: entry.load()()  # type: ignore[misc]
        for entry in entry_points(group="vllm.platform_plugins")
        if entry.name != ENTRY_POINT_NAME
        and (VLLM_PLUGINS is None or entry.name in VLLM_PLUGINS)
    }


def _first_claim(detectors: Mapping[str, Callable[[], object]]) -> str | None:
    for name, detector in detectors.items():
        try:
            if detector() is not None:
                return name
        except Exception:
            # vLLM calls the same detector, reports its failure and counts it as "no".
            logger.debug("Platform detector %r failed.", name, exc_info=True)
    return None
