"""vLLM's ROCm platform, with the fp32 reductions."""

from typing import Any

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

    @classmethod
    def cannot_serve(cls, backend: str, layer: Any, model: Any) -> str | None:
        cap = getattr(model.hf_text_config, "attn_logit_softcapping", None)
        if backend == "ROCM_ATTN" and cap:
            return "ROCM_ATTN ignores this model's attn_logit_softcapping"
        return None

    @classmethod
    def hides_overflow(cls, backend: str) -> bool:
        # Its maximum passes over NaN scores, which then all get a weight of zero.
        return backend == "ROCM_ATTN"
