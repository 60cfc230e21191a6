"""Which vLLM releases we run on, and how they differ. It imports none of them."""

from importlib.metadata import PackageNotFoundError, version
from typing import Any

from packaging.version import Version

SUPPORTED_VLLM = ((0, 35), (0, 36))


def installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def unsupported_vllm() -> str | None:
    """Why the installed vLLM is not one that we have tested, or None if it is."""
    supported = " and ".join("{}.{}.x".format(*r) for r in SUPPORTED_VLLM)
    found = installed_version("vllm")
    if found is None:
        return f"vLLM is not installed (this release supports vLLM {supported})"
    if Version(found).release[:2] not in SUPPORTED_VLLM:
        return f"vLLM {found} is installed, but this release supports vLLM {supported}"
    return None


def is_newer_vllm() -> bool:
    found = installed_version("vllm")
    return found is not None and Version(found).release[:2] > SUPPORTED_VLLM[-1]


def held_prompt_embeds(state: Any) -> dict[str, Any]:
    """What a `PromptEmbedsState` holds for each request. 0.35 has the longer name."""
    return state.tensors if hasattr(state, "tensors") else state.gpu_tensors


def is_unset(setting: object) -> bool:
    """Whether a setting awaits its default. 0.35 has None for that, 0.36 a marker."""
    from vllm.config import utils

    return setting is None or setting is getattr(utils, "_RUNTIME_DEFAULT", None)


def humming_fp8_kernel() -> type:
    """0.35 has the longer name."""
    from vllm.model_executor.kernels import linear

    found = getattr(linear, "HummingFp8LinearKernel", None)
    return found or linear.HummingFP8ScaledMMLinearKernel
