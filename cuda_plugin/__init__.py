"""NVIDIA cards, on vLLM's CUDA platform."""

from cuda_plugin.detection import detect
from platform_plugins.core_kernels import TRITON_ATTENTION
from platform_plugins.hardware import Hardware
from platform_plugins.options import REDUCTIONS

HARDWARE = Hardware(
    name="cuda",
    detect=detect,
    platform="cuda_plugin.platform.CudaPluginPlatform",
    attention_backends=(TRITON_ATTENTION,),
    fp32_reductions=REDUCTIONS,
)
