"""Serves from the CPU with any vLLM build, PyPI's CUDA wheel included."""

from platform import machine  # `platform` is also this package's submodule

from platform_plugins.api import (
    PORTABLE_GEMM,
    REDUCTIONS,
    TORCH_ATTENTION,
    Detection,
    Hardware,
    Kernel,
    Presence,
)


def detect() -> Detection:
    return Detection(Presence.USABLE, f"this machine has an {machine()} CPU")


HARDWARE = Hardware(
    name="cpu",
    detect=detect,
    platform="cpu_plugin.platform.CpuPluginPlatform",
    attention_backends=(
        Kernel("NATIVE_PAGED", "cpu_plugin.native.backend.NativeAttentionBackend"),
        TORCH_ATTENTION,
    ),
    quantized_gemms=(
        Kernel("native", "cpu_plugin.quantized.native.NativeGemm"),
        PORTABLE_GEMM,
    ),
    dense_gemms=(
        Kernel("onednn", "cpu_plugin.dense.OneDnnGemm"),
        Kernel("native_dense", "cpu_plugin.dense.NativeDenseGemm"),
        Kernel("fbgemm", "cpu_plugin.dense.FbgemmGemm"),
        Kernel("portable", "cpu_plugin.dense.PortableGemm"),
    ),
    fp32_reductions=REDUCTIONS,
    device_type="cpu",
    last_resort=True,
    selftest="cpu_plugin.native.conformance",
)
