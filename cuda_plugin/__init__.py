"""NVIDIA cards, on vLLM's CUDA platform."""

from cuda_plugin.chips import CHIPS
from cuda_plugin.detection import detect
from platform_plugins.api import (
    PORTABLE_GEMM,
    REDUCTIONS,
    TRITON_ATTENTION,
    TRITON_GEMM,
    Hardware,
)

HARDWARE = Hardware(
    name="cuda",
    detect=detect,
    platform="cuda_plugin.platform.CudaPluginPlatform",
    attention_backends=(TRITON_ATTENTION,),
    quantized_gemms=(TRITON_GEMM, PORTABLE_GEMM),
    fp32_reductions=REDUCTIONS,
    chips=CHIPS,
    launch_settings="cuda_plugin.launch_settings:BY_FAMILY",
    device_type="cuda",
)
