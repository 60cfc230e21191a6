"""Simulated NVIDIA and AMD cards, under vLLM's real platform classes and ours.

Only the machine is faked: the management library that names the card, and the
compiled extensions. Triton kernels run under the interpreter, on host memory.
"""

from dataclasses import dataclass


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
    "rx7900": Card("AMD Radeon RX 7900 XT", "gfx1100", 20),
    "rx9060": Card("AMD Radeon RX 9060 XT", "gfx1200", 16),
}

# With no device visible, vLLM keeps the real Triton although it has no driver.
ENVIRONMENT = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # a compiled extension
    # A forked engine inherits the simulation.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}
