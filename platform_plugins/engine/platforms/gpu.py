"""What the NVIDIA and AMD platforms share: vLLM's choices, less their holes."""

import re
from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import torch
from vllm.utils.import_utils import resolve_obj_by_qualname

from platform_plugins.engine.platforms.base import PluginPlatform
from platform_plugins.hardware import Chip
from platform_plugins.kernel_choice import log_choice
from platform_plugins.log import get_logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from platform_plugins.kernels.row_scan import RowScan

logger = get_logger(__name__)


class GpuPlatform(PluginPlatform):
    has_stock_gemms = True
    stock_fp32_attention: tuple[str, ...]
    """vLLM's backends with fp32 scores, sums and split-KV partials, fastest first."""
    stock_fp32_gemms: tuple[str, ...] = (
        "unquantized",
        "Packed",  # ours
        "Conch",
        "Triton(W4A16|WNA16|Int8|Fp8Block|Experts)",
        "MoeWNA16",
    )
    """Patterns for its matmuls that sum in fp32. A chip can take some off each list."""

    @classmethod
    @abstractmethod
    def chip(cls) -> Chip: ...

    @classmethod
    def known_holes(cls, vllm_config: "VllmConfig") -> set[str]:
        # In bfloat16 neither attention's partials nor a recurrent state can overflow.
        in_float16 = vllm_config.model_config.dtype == torch.float16
        return {"attention", "gemm", "state"} if in_float16 else {"gemm"}

    @classmethod
    def prepare_worker(cls, vllm_config: "VllmConfig") -> None:
        chip = cls.chip()
        logger.info("The chip is %s (%s).", chip.family, chip.cards)
        if vllm_config.model_config.dtype == torch.bfloat16 and not chip.bfloat16:
            logger.warning("%s only emulates bfloat16; float16 is faster.", chip.family)
        super().prepare_worker(vllm_config)
        if "gemm" in cls.reductions(vllm_config):
            cls.close_gemm_holes(vllm_config)

    @classmethod
    def close_gemm_holes(cls, vllm_config: "VllmConfig") -> None:
        from platform_plugins.quantization.ranking import rank_stock_gemms

        # By default, torch lets cuBLAS add up split-K parts in the output's type.
        matmul = torch.backends.cuda.matmul
        for switch in (
            "allow_fp16_reduced_precision_reduction",
            "allow_bf16_reduced_precision_reduction",
        ):
            # Batch-invariant mode has a stricter "off", which must not be overwritten.
            if getattr(matmul, switch):
                setattr(matmul, switch, False)
        rank_stock_gemms(cls.chip())

    @classmethod
    def why_not_stock_experts(cls, group_size: int) -> str | None:
        return None

    @classmethod
    def why_not_stock_floats(cls, encoding: str) -> str | None:
        is_lacking = encoding in cls.chip().lacks
        return f"vLLM has no kernel for {encoding} on this chip" if is_lacking else None

    @classmethod
    def sums_in_fp32(cls, kernel: str) -> bool | None:
        if cls.chip().is_narrow(kernel):
            return False
        ours = [kernel.name for kernel in cls.hardware().attention_backends]
        known = kernel in (*cls.stock_fp32_attention, *ours) or any(
            re.match(pattern, kernel) for pattern in cls.stock_fp32_gemms
        )
        return known or None

    @classmethod
    def safe_attention(cls) -> list[str]:
        stock = [name for name in cls.stock_fp32_attention if cls.sums_in_fp32(name)]
        return stock + super().safe_attention()

    @classmethod
    def row_scan(cls) -> "RowScan":
        from platform_plugins.kernels.triton_row_scan import scan_rows

        return scan_rows

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: Any,
        num_heads: int | None = None,
    ) -> str:
        from vllm.config import get_current_vllm_config_or_none

        from platform_plugins.attention.registry import choose_among_registered

        layer, config = attn_selector_config, get_current_vllm_config_or_none()
        path = super().get_attn_backend_cls(selected_backend, layer, num_heads)
        name = resolve_obj_by_qualname(path).get_name()
        ours = [kernel.name for kernel in cls.hardware().attention_backends]
        largest = cls.chip().stock_head_size or layer.head_size
        if name == "TRITON_ATTN" and layer.head_size > largest:
            why = f"{name} does not fit this chip's shared memory"
            job = f"attention with heads over {largest}"
            return choose_among_registered([*ours, name], layer, why, job)
        in_fp32 = cls.sums_in_fp32(name)
        if not in_fp32 and config is not None and config.model_config is not None:
            reductions = cls.reductions(config)
            why = f"{name} is not known to keep its sums in fp32"
            safe = [n for n in cls.stock_fp32_attention if cls.sums_in_fp32(n)]
            if "attention" in reductions.asked:
                if selected_backend is not None:
                    raise ValueError(
                        "--fp32-reduce attention contradicts --attention-backend: "
                        f"{why}."
                    )
                return choose_among_registered(
                    cls.safe_attention(), layer, why, "--fp32-reduce attention"
                )
            if "attention" in reductions and in_fp32 is False and not selected_backend:
                return choose_among_registered([*safe, name], layer, why)
        log_choice(
            "attention", name, "asked for" if selected_backend else "vLLM's choice"
        )
        return path
