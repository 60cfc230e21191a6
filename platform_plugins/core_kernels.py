"""The core's kernels, for any hardware declaration to list."""

from platform_plugins.hardware import Kernel

TORCH_ATTENTION = Kernel(
    "TORCH_PAGED", "platform_plugins.attention.torch_backend.TorchAttentionBackend"
)
TRITON_GEMM = Kernel(
    "triton", "platform_plugins.kernels.quantized.triton_gemm.TritonGemm"
)
PORTABLE_GEMM = Kernel(
    "dequantize", "platform_plugins.kernels.quantized.portable.PortableGemm"
)
TRITON_ATTENTION = Kernel(
    "TRITON_PAGED", "platform_plugins.attention.triton_backend.TritonPagedBackend"
)
