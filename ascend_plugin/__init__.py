"""Huawei Ascend 910B (Atlas A2), on torch-npu."""

from ascend_plugin.detection import detect
from ascend_plugin.software import describe
from platform_plugins.api import (
    PORTABLE_GEMM,
    REDUCTIONS,
    TORCH_ATTENTION,
    Hardware,
    Kernel,
)

HARDWARE = Hardware(
    name="ascend",
    detect=detect,
    platform="ascend_plugin.platform.AscendPlatform",
    attention_backends=(
        Kernel(
            "ASCEND_PAGED", "ascend_plugin.attention.backend.AscendAttentionBackend"
        ),
        TORCH_ATTENTION,
    ),
    quantized_gemms=(Kernel("ascend", "ascend_plugin.gemm.AscendGemm"), PORTABLE_GEMM),
    fp32_reductions=REDUCTIONS,
    software=describe,
    selftest="ascend_plugin.selftest",
    device_type="npu",
    hosts={"vllm_ascend": "ascend_plugin.guest.VllmAscend"},
)
