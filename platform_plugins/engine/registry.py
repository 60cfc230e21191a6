"""Hands the kernels in a hardware declaration to vLLM."""

from typing import Any

from vllm.platforms.interface import PlatformEnum
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from platform_plugins.hardware import Hardware
from platform_plugins.log import get_logger

logger = get_logger(__name__)


def register_declared_kernels(hardware: Hardware, platform: PlatformEnum) -> None:
    for backend in hardware.attention_backends:
        known = AttentionBackendEnum.__members__.get(backend.name)
        register_backend(known or backend.name, backend.class_path)
    if hardware.quantized_gemms:
        from vllm.model_executor.kernels.linear import _POSSIBLE_KERNELS

        # The public register_linear_kernel appends, so a stock kernel would still win.
        _POSSIBLE_KERNELS.setdefault(platform, [])[:0] = [
            resolve_obj_by_qualname(gemm.class_path)
            for gemm in hardware.quantized_gemms
        ]


def choose_attention_backend(
    hardware: Hardware, requested: AttentionBackendEnum | None, layer: Any
) -> str:
    """The first declared backend that supports `layer`, an AttentionSelectorConfig."""
    candidates = [
        backend
        for backend in hardware.attention_backends
        if requested is None or backend.name == requested.name
    ]
    if requested is not None and not candidates:
        names = ", ".join(backend.name for backend in hardware.attention_backends)
        raise ValueError(
            f"--attention-backend {requested.name} does not run on {hardware.name}. "
            f"Use one of: {names}."
        )
    refusals = []
    for backend in candidates:
        reasons = resolve_obj_by_qualname(backend.class_path).validate_configuration(
            device_capability=None, **layer._asdict()
        )
        if not reasons:
            why = "asked for" if requested else "the first that supports this model"
            logger.info("Attention backend %s: %s.", backend.name, why)
            return backend.class_path
        refusals.append(f"{backend.name}: {', '.join(reasons)}")
    raise ValueError(
        f"No attention backend on {hardware.name} can serve this model "
        f"({'; '.join(refusals)})."
    )
