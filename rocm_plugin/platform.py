"""vLLM's ROCm platform, with the fp32 reductions."""

from vllm.platforms.rocm import _GCN_ARCH, RocmPlatform

from platform_plugins.engine.platforms.gpu import GpuPlatform
from platform_plugins.hardware import Chip, find_chip


class RocmPluginPlatform(GpuPlatform, RocmPlatform):
    stock_gemms_take_float32 = True
    stock_fp32_attention = ("TRITON_ATTN", "TRITON_MLA", "ROCM_ATTN", "ROCM_RDNA_ATTN")
    stock_fp32_gemms = (*GpuPlatform.stock_fp32_gemms, "RDNA", "TorchW8A16")

    @classmethod
    def chip(cls) -> Chip:
        return find_chip(_GCN_ARCH)
