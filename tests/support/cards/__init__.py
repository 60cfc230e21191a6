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
    num_cores: int
    """Streaming multiprocessors, or compute units."""
    shared_memory_kib: int = 64
    """The most that one block can have."""

    @property
    def is_amd(self):
        return self.architecture.startswith("gfx")


CARDS = {
    "t4": Card("Tesla T4", "sm_75", 16, 40),
    "a100": Card("NVIDIA A100-SXM4-80GB", "sm_80", 80, 108, 163),
    "rtx3090": Card("NVIDIA GeForce RTX 3090", "sm_86", 24, 82, 99),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", "sm_89", 24, 128, 99),
    "h100": Card("NVIDIA H100 80GB HBM3", "sm_90", 80, 132, 227),
    "b200": Card("NVIDIA B200", "sm_100", 180, 148, 227),
    "rx6800": Card("AMD Radeon RX 6800", "gfx1030", 16, 60),
    "rx7900": Card("AMD Radeon RX 7900 XT", "gfx1100", 20, 84),
    "rx9060": Card("AMD Radeon RX 9060 XT", "gfx1200", 16, 32),
    "mi300x": Card("AMD Instinct MI300X", "gfx942", 192, 304),
}

# With no device visible, vLLM keeps the real Triton although it has no driver.
ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    # The interpreter's tiles are over before a second thread has woken.
    "OPENBLAS_NUM_THREADS": "1",
    # A forked engine inherits the simulation.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    # Or FlashInfer would download its kernels, or compile them.
    "FLASHINFER_DISABLE_JIT": "1",
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
}

# Warm-up fills the largest batch, and the interpreter runs one program at a time.
SIZES = ("--max-num-seqs=4", "--max-num-batched-tokens=64", "--max-model-len=256")

# vLLM would take the whole card, and count other processes' memory as its own.
SHARING = ("--kv-cache-memory-bytes=256M", "--gpu-memory-utilization=0.02")
