"""Environment variables, in the form of vLLM's own registry."""

import hashlib
import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

HARDWARE = "VLLM_PLATFORM_HARDWARE"
GUARDS = "VLLM_PLATFORM_GUARDS"


def requested_hardware() -> str | None:
    """The hardware that the user chose in place of detection, or "none"."""
    return os.environ.get(HARDWARE, "").strip().lower() or None


def requested_guards() -> str | None:
    """Their mode, where no option gives one."""
    return os.environ.get(GUARDS, "").strip().lower() or None


def cache_folder() -> Path:
    """Inside vLLM's own cache, which users already keep between containers."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
    root = Path(os.environ.get("VLLM_CACHE_ROOT") or default)
    return Path(os.path.expanduser(root / "platform_plugins"))


VARIABLES: dict[str, Callable[[], object]] = {
    HARDWARE: requested_hardware,
    GUARDS: requested_guards,
}


def key_compiled_code(name: str, facts: object) -> None:
    """vLLM keys its compile cache on every entry of its registry of variables. Its
    config would not do: a multimodal model's language model compiles under a copy."""
    key = hashlib.sha256(repr(facts).encode()).hexdigest()
    registry = import_module("vllm.envs").environment_variables
    registry[f"VLLM_PLATFORM_COMPILED_{name}"] = lambda: key
