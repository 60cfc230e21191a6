"""What the NVIDIA and AMD platforms share: vLLM's choices, less their holes."""

import re
from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import torch
from vllm.utils.import_utils import resolve_obj_by_qualname

from platform_plugins.engine.platform import PluginPlatform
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
        logger.info("The chip is %s (%s).", chip.name, chip.cards)
        if vllm_config.model_config.dtype == torch.bfloat16 and not chip.bfloat16:
            logger.warning("%s only emulates bfloat16; float16 is faster.", chip.name)
        super().prepare_worker(vllm_config)
        if "gemm" in cls.reductions(vllm_config):
            cls.close_gemm_holes(vllm_config)

    @classmethod
    def close_gemm_holes(cls, vllm_config: "VllmConfig") -> None:
        from platform_plugins.quantization.ranking import rank_stock_gemms

        _forbid_16_bit_blas_reductions()
        rank_stock_gemms(cls.chip())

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

        stock_choice = super().get_attn_backend_cls
        path = stock_choice(selected_backend, attn_selector_config, num_heads)
        name = resolve_obj_by_qualname(path).get_name()
        config = get_current_vllm_config_or_none()
        why = "asked for" if selected_backend else "vLLM's choice"
        if config is not None and config.model_config is not None:
            reductions, in_fp32 = cls.reductions(config), cls.sums_in_fp32(name)
            shortfall = f"{name} is not known to keep its sums in fp32"
            candidates = [n for n in cls.stock_fp32_attention if cls.sums_in_fp32(n)]
            backend = None
            if "attention" in reductions.asked and not in_fp32:
                if selected_backend is not None:
                    raise ValueError(
                        "--fp32-reduce attention contradicts --attention-backend: "
                        f"{shortfall}."
                    )
                candidates += [k.name for k in cls.hardware().attention_backends]
                if not (backend := cls._first_valid(candidates, attn_selector_config)):
                    raise ValueError(
                        f"--fp32-reduce attention cannot be honoured: {shortfall}, and "
                        "none of the backends that do supports this model."
                    )
            elif (
                "attention" in reductions and in_fp32 is False and not selected_backend
            ):
                backend = cls._first_valid(candidates, attn_selector_config)
            if backend is not None:
                name, path, why = backend.name, backend.get_path(), shortfall
        log_choice("attention", name, why)
        return path

    @classmethod
    def _first_valid(cls, names: list[str], layer: Any) -> Any:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        for backend in (AttentionBackendEnum[name] for name in names):
            try:
                reasons = backend.get_class().validate_configuration(
                    device_capability=cls.get_device_capability(), **layer._asdict()
                )
            except ImportError as error:
                reasons = [repr(error)]
            if not reasons:
                return backend
            logger.info("%s cannot serve this model: %s.", backend.name, reasons)
        return None


def _forbid_16_bit_blas_reductions() -> None:
    """By default, torch lets cuBLAS add up split-K parts in the output's type."""
    matmul = torch.backends.cuda.matmul
    for switch in (
        "allow_fp16_reduced_precision_reduction",
        "allow_bf16_reduced_precision_reduction",
    ):
        # Batch-invariant mode has a stricter "off", which must not be overwritten.
        if getattr(matmul, switch):
            setattr(matmul, switch, False)
