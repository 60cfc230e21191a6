"""AMD Radeon and Instinct cards, on vLLM's ROCm platform."""

from platform_plugins.api import (
    PORTABLE_GEMM,
    REDUCTIONS,
    TRITON_ATTENTION,
    TRITON_GEMM,
    Hardware,
)
from rocm_plugin.chips import CHIPS
from rocm_plugin.detection import detect

HARDWARE = Hardware(
    name="rocm",
    detect=detect,
    platform="rocm_plugin.platform.RocmPluginPlatform",
    attention_backends=(TRITON_ATTENTION,),
    quantized_gemms=(TRITON_GEMM, PORTABLE_GEMM),
    fp32_reductions=REDUCTIONS,
    chips=CHIPS,
    launch_settings="rocm_plugin.launch_settings:BY_FAMILY",
    device_type="cuda",
)
