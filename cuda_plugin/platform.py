"""vLLM's CUDA platform, with the fp32 reductions."""

from dataclasses import replace
from typing import TYPE_CHECKING

from vllm import envs
from vllm.platforms.cuda import CudaPlatform
from vllm.utils.import_utils import has_humming

from platform_plugins.engine.platforms.gpu import GpuPlatform
from platform_plugins.hardware import Chip, find_chip

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class CudaPluginPlatform(GpuPlatform, CudaPlatform):
    stock_fp32_attention = (
        "FLASH_ATTN",
        "TRITON_ATTN",
        "TRITON_MLA",
        "FLEX_ATTENTION",
    )
    stock_fp32_gemms = (
        *GpuPlatform.stock_fp32_gemms,
        "(Batched)?(Marlin|Humming)",
        "Machete",
        "Cutlass(W4A8|Int8|Fp8Block)",
    )

    @classmethod
    def chip(cls) -> Chip:
        capability = cls.get_device_capability()
        chip = find_chip(f"sm_{capability.to_int() if capability else 0}")
        switches = {
            "(Batched)?Humming": envs.VLLM_HUMMING_USE_F16_ACCUM,
            "Marlin.*LinearKernel": envs.VLLM_MARLIN_USE_ATOMIC_ADD,
        }
        by_request = [pattern for pattern, is_on in switches.items() if is_on]
        return replace(chip, narrow_kernels=(*chip.narrow_kernels, *by_request))

    @classmethod
    def why_not_stock_experts(cls, group_size: int) -> str | None:
        # Of vLLM's other expert kernels only Humming reads every layout, in groups.
        has_other = has_humming() and group_size != -1
        is_narrow = cls.chip().is_narrow("MarlinExperts") and not has_other
        return "Marlin sums in 16 bits here" if is_narrow else None

    @classmethod
    def why_not_stock_floats(cls, encoding: str) -> str | None:
        if (
            encoding == "fp8"
            and cls.chip().is_narrow("MarlinFp8")
            and not has_humming()
        ):
            return "Marlin sums in 16 bits here"
        return super().why_not_stock_floats(encoding)

    @classmethod
    def close_gemm_holes(cls, vllm_config: "VllmConfig") -> None:
        from cuda_plugin.humming import forbid_stream_k

        super().close_gemm_holes(vllm_config)
        forbid_stream_k()
