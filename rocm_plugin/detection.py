"""Whether there is an AMD card that this install can use, and if not, the cure."""

import os
from pathlib import Path

from platform_plugins import pci
from platform_plugins.api import Detection, Presence

_AMD = 0x1002
COMPUTE_DEVICE = Path("/dev/kfd")
# Under WSL, ROCm reaches the card through this instead.
WSL_DEVICE = Path("/dev/dxg")


def detect() -> Detection:
    import torch
    from vllm.platforms import rocm_platform_plugin

    claimed = rocm_platform_plugin() is not None
    # The `radeon` driver runs only cards from before ROCm, such as a server's console.
    if not claimed and not pci.has_card(_AMD, ignored_driver="radeon"):
        return Detection(Presence.ABSENT, "no AMD card was found")
    if torch.version.hip is None:
        return _unusable(
            f"torch {torch.__version__} is not a ROCm build; PyPI's vLLM wheel is for "
            "CUDA. Install vLLM's ROCm wheel, which needs Python 3.12 and the index in "
            "vLLM's install guide, or use the vllm/vllm-openai-rocm image."
        )
    if not WSL_DEVICE.exists():
        if not COMPUTE_DEVICE.exists():
            return _unusable(
                "/dev/kfd is missing. Load the amdgpu driver; give a container "
                "`--device /dev/kfd --device /dev/dri`."
            )
        if not os.access(COMPUTE_DEVICE, os.R_OK | os.W_OK):
            return _unusable(
                "this user may not open /dev/kfd. Join the `render` and `video` "
                "groups; give a container `--group-add` for both."
            )
    if not claimed:
        return _unusable(
            "amdsmi, which vLLM asks, does not list it. Install the amdsmi package of "
            "your ROCm release, and check the driver with `amd-smi list`."
        )
    return Detection(Presence.USABLE, "AMD's driver reports a card")


def _unusable(problem: str) -> Detection:
    return Detection(Presence.UNUSABLE, f"An AMD card is present, but {problem}")
