"""Whether there is an NVIDIA card that this install can use, and if not, the cure."""

import ctypes

from platform_plugins import pci
from platform_plugins.api import Detection, Presence

_NVIDIA = 0x10DE


def detect() -> Detection:
    import torch
    from vllm.platforms import cuda_platform_plugin

    claimed = cuda_platform_plugin() is not None
    if not claimed and not pci.has_card(_NVIDIA):
        return Detection(Presence.ABSENT, "no NVIDIA card was found")
    if torch.version.cuda is None:
        return _unusable(
            f"torch {torch.__version__} is not a CUDA build. Install vLLM's CUDA "
            "wheel, which the `cuda` extra brings."
        )
    if not claimed:
        return _unusable(
            "its driver does not answer. Install or reload NVIDIA's driver until "
            "`nvidia-smi` lists the card; give a container `--gpus all`."
        )
    # Within a major version of CUDA, an older driver runs a newer runtime.
    driver, needed = _driver_cuda_major(), int(torch.version.cuda.split(".")[0])
    if driver is not None and driver < needed:
        return _unusable(
            f"its driver supports CUDA {driver} and torch needs CUDA {needed}. Upgrade "
            f"the driver, or install a vLLM built for CUDA {driver}."
        )
    return Detection(Presence.USABLE, "NVIDIA's driver reports a card")


def _unusable(problem: str) -> Detection:
    return Detection(Presence.UNUSABLE, f"An NVIDIA card is present, but {problem}")


def _driver_cuda_major() -> int | None:
    """Asks libcuda, since NVML does not see NVIDIA's forward-compatibility package.

    The call does not initialise CUDA, so vLLM can still fork.
    """
    from vllm import envs

    if envs.VLLM_ENABLE_CUDA_COMPATIBILITY:
        return None  # vLLM's workers will load a newer libcuda than this process would
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None  # it may be on a path that only torch knows
    version = ctypes.c_int()
    failed = library.cuDriverGetVersion(ctypes.byref(version))
    return None if failed or not version.value else version.value // 1000
