"""Environment variables, in the form of vLLM's own registry."""

import os
from collections.abc import Callable

HARDWARE = "VLLM_PLATFORM_HARDWARE"


def requested_hardware() -> str | None:
    """The hardware that the user chose in place of detection, or "none"."""
    return os.environ.get(HARDWARE, "").strip().lower() or None


VARIABLES: dict[str, Callable[[], object]] = {HARDWARE: requested_hardware}
