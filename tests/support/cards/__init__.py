"""Simulated NVIDIA and AMD cards, under vLLM's own platform, worker and defaults.

Only the machine is faked: the driver, the device's memory and graphs, and the compiled
kernels. Tensors live in host memory, Triton kernels run under the interpreter, and
Inductor compiles for the CPU. docs/architecture.md lists what that cannot show.
"""

import os
from dataclasses import dataclass

REAL = os.environ.get("REAL_CARD")
"""The card in this machine, if its tests and the CPU's are to be served on it."""


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str
    memory_gib: int

    @property
    def is_amd(self):
        return self.architecture.startswith("gfx")


CARDS = {
    "t4": Card("Tesla T4", "sm_75", 16),
    "h100": Card("NVIDIA H100 80GB HBM3", "sm_90", 80),
    "rx6800": Card("AMD Radeon RX 6800", "gfx1030", 16),
    "rx7900": Card("AMD Radeon RX 7900 XT", "gfx1100", 20),
    "rx9060": Card("AMD Radeon RX 9060 XT", "gfx1200", 16),
}

# With no device visible, vLLM keeps the real Triton although it has no driver.
ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    # A forked engine inherits the simulation.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}

# Warm-up fills the largest batch, and the interpreter runs one program at a time.
SIZES = ("--max-num-seqs=4", "--max-num-batched-tokens=64", "--max-model-len=256")

# vLLM would take the whole card, and count other processes' memory as its own.
SHARING = ("--kv-cache-memory-bytes=256M", "--gpu-memory-utilization=0.02")
