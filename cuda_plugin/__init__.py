"""NVIDIA cards, on vLLM's CUDA platform."""

from cuda_plugin.chips import CHIPS
from cuda_plugin.detection import detect
from platform_plugins.core_kernels import PORTABLE_GEMM, TRITON_ATTENTION, TRITON_GEMM
from platform_plugins.hardware import Hardware
from platform_plugins.options import REDUCTIONS

HARDWARE = Hardware(
    name="cuda",
    detect=detect,
    platform="cuda_plugin.platform.CudaPluginPlatform",
    attention_backends=(TRITON_ATTENTION,),
    quantized_gemms=(TRITON_GEMM, PORTABLE_GEMM),
    fp32_reductions=REDUCTIONS,
    chips=CHIPS,
    device_type="cuda",
)
