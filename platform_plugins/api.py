"""All that another package may import from this one.

Every vLLM process reads every declaration. So the names that need torch or vLLM are
imported only when they are first asked for.
"""

from importlib import import_module
from typing import Any

from platform_plugins.core_kernels import (
    PORTABLE_GEMM,
    TORCH_ATTENTION,
    TRITON_ATTENTION,
    TRITON_GEMM,
)
from platform_plugins.hardware import (
    Chip,
    Detection,
    ExtraKernels,
    Hardware,
    Kernel,
    Presence,
    Software,
)
from platform_plugins.options import REDUCTIONS

_HEAVY = {
    "Host": "host",
    "PluginPlatform": "engine.platforms.base",
    "TritonlessPlatform": "engine.platforms.tritonless",
    "TritonlessWorker": "engine.torch_runner.worker",
    "TorchAttentionBackend": "attention.torch_backend",
    "TorchAttentionImpl": "attention.torch_backend",
    "FusedKernels": "kernels.fused_layers",
    "replace_layers": "engine.platforms.fused_layers",
    "QuantizedGemm": "kernels.quantized.gemm",
    "PackedWeight": "kernels.quantized.weight",
    "WeightFormat": "quantization.formats.base",
    "ENCODINGS": "kernels.quantized.dequantize",
    "packed_method": "quantization.stock",
    "Check": "kernels.conformance.runner",
    "Verified": "kernels.conformance.runner",
    "Mismatch": "kernels.conformance.runner",
    "Unsupported": "kernels.conformance.runner",
}
__all__ = [
    "PORTABLE_GEMM",
    "REDUCTIONS",
    "TORCH_ATTENTION",
    "TRITON_ATTENTION",
    "TRITON_GEMM",
    "Chip",
    "Detection",
    "ExtraKernels",
    "Hardware",
    "Kernel",
    "Presence",
    "Software",
    *_HEAVY,
]


def __getattr__(name: str) -> Any:
    if name not in _HEAVY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"platform_plugins.{_HEAVY[name]}"), name)
