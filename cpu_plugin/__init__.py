"""Serves from the CPU with any vLLM build, PyPI's CUDA wheel included."""

import platform

from platform_plugins.hardware import Detection, Hardware, Kernel, Presence


def detect() -> Detection:
    return Detection(Presence.USABLE, f"this machine has an {platform.machine()} CPU")


HARDWARE = Hardware(
    name="cpu",
    detect=detect,
    platform="cpu_plugin.platform.CpuPluginPlatform",
    attention_backends=(
        Kernel(
            "TORCH_PAGED",
            "platform_plugins.attention.torch_backend.TorchAttentionBackend",
        ),
    ),
    last_resort=True,
)
