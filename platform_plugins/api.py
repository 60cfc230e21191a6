"""All that another package may import from this one.

A name is imported when it is first asked for, so a declaration stays light.
"""

from importlib import import_module
from typing import Any

_NAMES = {
    "hardware": "Chip Detection ExtraKernels Hardware Kernel Presence Software",
    "core_kernels": "PORTABLE_GEMM TORCH_ATTENTION TRITON_ATTENTION TRITON_GEMM",
    "host": "Host",
    "attention.torch_backend": "TorchAttentionBackend TorchAttentionImpl",
    "engine.platforms.base": "PluginPlatform",
    "engine.platforms.fused_layers": "replace_layers",
    "engine.platforms.tritonless": "TritonlessPlatform",
    "engine.torch_runner.worker": "TritonlessWorker",
    "kernels.fused_layers": "FusedKernels",
    "kernels.quantized.gemm": "QuantizedGemm",
    "kernels.quantized.weight": "PackedWeight",
    "quantization.format": "WeightFormat",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"platform_plugins.{_MODULES[name]}"), name)
