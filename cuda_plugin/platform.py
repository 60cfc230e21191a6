"""vLLM's CUDA platform, with the guards and the fp32 reductions."""

from vllm.platforms.cuda import CudaPlatform

from cuda_plugin.chips import find_chip
from platform_plugins.engine.gpu import GpuPlatform
from platform_plugins.hardware import Chip


class CudaPluginPlatform(GpuPlatform, CudaPlatform):
    # Not FLASHINFER, whose split-KV partials have the output's type.
    stock_fp32_attention = (
        "FLASH_ATTN",
        "TRITON_ATTN",
        "TRITON_MLA",
        "FLEX_ATTENTION",
    )

    @classmethod
    def chip(cls) -> Chip:
        capability = cls.get_device_capability()
        return find_chip(capability.to_int() if capability else 0)
