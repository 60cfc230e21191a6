"""What the NVIDIA and AMD platforms share: vLLM's choices, less their holes."""

import re
from abc import abstractmethod
from enum import Enum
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
    from platform_plugins.quantization.stock import Format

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
        # Only a float16 sum can overflow. In other dtypes, vLLM's choices all stand.
        in_float16 = vllm_config.model_config.dtype == torch.float16
        return {"attention", "gemm", "state"} if in_float16 else set()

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

        is_asked = "gemm" in cls.reductions(vllm_config).asked
        # By default, torch lets cuBLAS add up split-K parts in the output's type.
        matmul = torch.backends.cuda.matmul
        for dtype in ("fp16", "bf16") if is_asked else ("fp16",):
            switch = f"allow_{dtype}_reduced_precision_reduction"
            # Batch-invariant mode has a stricter "off", which must not be overwritten.
            if getattr(matmul, switch):
                setattr(matmul, switch, False)
        rank_stock_gemms(cls.gemm_order(vllm_config), with_experts=is_asked)

    @classmethod
    def gemm_order(cls, vllm_config: "VllmConfig") -> tuple[str, ...]:
        return cls.chip().gemm_order

    @classmethod
    def has_only_narrow_experts(cls, group_size: int) -> bool:
        """Whether all of vLLM's kernels for such integer experts sum in 16 bits."""
        return False

    @classmethod
    def keeps_experts_kernel(cls, kernel: str, weight_format: "Format") -> bool:
        """Whether this one stays, though the chip lists it as summing in 16 bits."""
        return False

    @classmethod
    def has_only_narrow_floats(cls, encoding: str) -> bool:
        return False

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
    def cannot_serve(cls, backend: str, layer: Any, model: Any) -> str | None:
        """Why a backend that accepts an AttentionSelectorConfig would then refuse the
        model, or compute something else."""
        return None

    @classmethod
    def hides_overflow(cls, backend: str) -> bool:
        """Whether a query that has overflowed gives finite values, and so no flag."""
        return False

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: Any,
        num_heads: int | None = None,
    ) -> str:
        from vllm.config import get_current_vllm_config_or_none

        from platform_plugins.attention.registry import (
            any_suits,
            choose_among_registered,
            note_layer,
        )

        note_layer(attn_selector_config)
        layer, config = attn_selector_config, get_current_vllm_config_or_none()
        ours = [kernel.name for kernel in cls.hardware().attention_backends]
        try:
            path = super().get_attn_backend_cls(selected_backend, layer, num_heads)
        except ValueError:
            if selected_backend is not None or not any_suits(ours, layer):
                raise
            return choose_among_registered(ours, layer, "none of vLLM's takes it")
        name = resolve_obj_by_qualname(path).get_name()
        model = config.model_config if config is not None else None
        if why_wrong := model and cls.cannot_serve(name, layer, model):
            others = [*cls._replacements(config, layer, num_heads), *ours]
            others = [other for other in others if other != name]
            if selected_backend is None and any_suits(others, layer):
                return choose_among_registered(others, layer, why_wrong)
            logger.warning("%s.", why_wrong)
        largest = cls.chip().stock_head_size or layer.head_size
        if name == "TRITON_ATTN" and layer.head_size > largest:
            why = f"{name} does not fit this chip's shared memory"
            job = f"attention with heads over {largest}"
            return choose_among_registered([*ours, name], layer, why, job)
        in_fp32 = cls.sums_in_fp32(name)
        hides = cls.hides_overflow(name)
        if model is not None and (hides or not in_fp32):
            reductions = cls.reductions(config)
            why = f"{name} is not known to keep its sums in fp32"
            if in_fp32:
                why = f"{name} would hide an overflow"
            elif "attention" in reductions.asked:
                if selected_backend is not None:
                    raise ValueError(
                        "--fp32-reduce attention contradicts --attention-backend: "
                        f"{why}."
                    )
                return choose_among_registered(
                    cls.safe_attention(), layer, why, "--fp32-reduce attention"
                )
            may_replace = "attention" in reductions and selected_backend is None
            if may_replace and (hides or in_fp32 is False):
                others = cls._replacements(config, layer, num_heads)
                if others:
                    return choose_among_registered(others, layer, why)
        log_choice(
            "attention", name, "asked for" if selected_backend else "vLLM's choice"
        )
        return path

    @classmethod
    def _replacements(
        cls, config: "VllmConfig", layer: Any, num_heads: int | None
    ) -> list[str]:
        """vLLM's own backends that sum in fp32 and take the whole configuration."""
        parallel = config.parallel_config
        caches = {config.cache_config.cache_dtype, layer.kv_cache_dtype or "auto"}
        # Backends accept these when they are asked, and then fail as they start. A
        # connector's other end may need the layout of vLLM's own choice.
        if (
            caches - {"auto", "float16"}
            or parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1
            or config.kv_transfer_config
        ):
            return []
        valid, _ = cls.get_valid_backends(cls.get_device_capability(), layer, num_heads)
        # Each is a tuple, whose fields differ between CUDA and ROCm.
        names = {item.name for row in valid for item in row if isinstance(item, Enum)}
        safe = [name for name in cls.stock_fp32_attention if cls.sums_in_fp32(name)]
        return [name for name in safe if name in names and not cls.hides_overflow(name)]
