"""Which vLLM releases we run on. Importing this imports none of them."""

from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version

SUPPORTED_VLLM = (0, 35)


def installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


def unsupported_vllm() -> str | None:
    """Why the installed vLLM cannot be used, or None if it can."""
    supported = "{}.{}.x".format(*SUPPORTED_VLLM)
    found = installed_version("vllm")
    if found is None:
        return f"vLLM is not installed (this release supports vLLM {supported})"
    if Version(found).release[:2] != SUPPORTED_VLLM:
        return f"vLLM {found} is installed, but this release supports vLLM {supported}"
    return None


def rocm_architecture() -> str:
    """vLLM keeps the gfx name private, and asking torch would initialise the card."""
    from vllm.platforms.rocm import _GCN_ARCH

    return str(_GCN_ARCH)
