"""vLLM's ROCm platform, with the guards and the fp32 reductions."""

from vllm.platforms.rocm import RocmPlatform

from platform_plugins.engine.compat import rocm_architecture
from platform_plugins.engine.gpu import GpuPlatform
from platform_plugins.hardware import Chip
from rocm_plugin.chips import find_chip


class RocmPluginPlatform(GpuPlatform, RocmPlatform):
    stock_fp32_attention = ("TRITON_ATTN", "TRITON_MLA", "ROCM_ATTN", "ROCM_RDNA_ATTN")
    stock_fp32_gemms = (*GpuPlatform.stock_fp32_gemms, "RDNA", "TorchW8A16")

    @classmethod
    def chip(cls) -> Chip:
        return find_chip(rocm_architecture())
