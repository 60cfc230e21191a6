"""A stranger's package: one new kind of hardware, and one more kernel for the CPU."""

import os

from platform_plugins.api import (
    Detection,
    ExtraKernels,
    Hardware,
    Kernel,
    Presence,
)

ATTENTION = Kernel("ACME_ATTN", "acme_attention.AcmeAttentionBackend")


def detect():
    presence = Presence(os.environ.get("ACME_CARD", "absent"))
    return Detection(presence, f"The Acme card is {presence.value}.")


HARDWARE = Hardware(
    name="acme",
    detect=detect,
    platform="acme_platform.AcmePlatform",
    attention_backends=(ATTENTION,),
)
CPU_KERNELS = ExtraKernels("cpu", attention_backends=(ATTENTION,))
