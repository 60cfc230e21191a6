"""AMD Radeon and Instinct cards, on vLLM's ROCm platform."""

from platform_plugins.core_kernels import PORTABLE_GEMM, TRITON_ATTENTION, TRITON_GEMM
from platform_plugins.hardware import Hardware
from platform_plugins.options import REDUCTIONS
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
    device_type="cuda",
)
