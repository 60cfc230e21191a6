"""vLLM's CUDA platform, with the fp32 reductions."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.platforms.cuda import CudaPlatform
from vllm.utils.import_utils import has_humming

from platform_plugins.engine.platforms.gpu import GpuPlatform
from platform_plugins.hardware import Chip, find_chip

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from platform_plugins.quantization.stock import Format


class CudaPluginPlatform(GpuPlatform, CudaPlatform):
    stock_fp32_attention = (
        "FLASH_ATTN",
        "TRITON_ATTN",
        "TRITON_MLA",
        "FLEX_ATTENTION",
    )
    stock_fp32_gemms = (
        *GpuPlatform.stock_fp32_gemms,
        "(Batched)?Marlin",
        "Machete",
        "Cutlass(W4A8|Int8|Fp8Block)",
    )

    @classmethod
    def chip(cls) -> Chip:
        capability = cls.get_device_capability()
        chip = find_chip(f"sm_{capability.to_int() if capability else 0}")
        if envs.VLLM_MARLIN_USE_ATOMIC_ADD:
            narrow = (*chip.narrow_kernels, "Marlin.*LinearKernel")
            return replace(chip, narrow_kernels=narrow)
        return chip

    @classmethod
    def sums_in_fp32(cls, kernel: str) -> bool | None:
        if "Humming" in kernel:  # whose stream-K we turn off
            return not envs.VLLM_HUMMING_USE_F16_ACCUM
        return super().sums_in_fp32(kernel)

    @classmethod
    def cannot_serve(cls, backend: str, layer: Any, model: Any) -> str | None:
        from platform_plugins.attention.triton_backend import stock_refuses_cache

        if backend == "TRITON_ATTN" and stock_refuses_cache(layer.kv_cache_dtype or ""):
            return "TRITON_ATTN refuses a float8 cache on this chip"
        return None

    @classmethod
    def gemm_order(cls, vllm_config: "VllmConfig") -> tuple[str, ...]:
        order = super().gemm_order(vllm_config)
        if vllm_config.model_config.use_mla and order[:1] == ("humming",):
            # MLA reads an FP8 weight itself, in any layout that is not Marlin's.
            return ("humming(?!fp8)", *order[1:])
        return order

    @classmethod
    def has_only_narrow_experts(cls, group_size: int) -> bool:
        # Of vLLM's other expert kernels only Humming reads every layout, in groups.
        has_other = has_humming() and group_size != -1
        return cls.chip().is_narrow("MarlinExperts") and not has_other

    @classmethod
    def keeps_experts_kernel(cls, kernel: str, weight_format: "Format") -> bool:
        from platform_plugins.quantization.formats.small_floats import SmallFloatFormat

        if "Marlin" not in kernel:
            return False
        if isinstance(weight_format, SmallFloatFormat):
            # Marlin sums NVFP4 in fp32 on every chip.
            return weight_format.encoding.name == "nvfp4"
        # Humming accepts experts with no groups, and then fails to repack them.
        return weight_format.group_size == -1

    @classmethod
    def has_only_narrow_floats(cls, encoding: str) -> bool:
        is_marlin_narrow = cls.chip().is_narrow("MarlinFp8")
        return encoding == "fp8" and is_marlin_narrow and not has_humming()

    @classmethod
    def close_gemm_holes(cls, vllm_config: "VllmConfig") -> None:
        from cuda_plugin.humming import forbid_stream_k, refuse_short_blocks

        super().close_gemm_holes(vllm_config)
        forbid_stream_k()
        refuse_short_blocks()
