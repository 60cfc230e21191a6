"""Hands a hardware declaration's attention backends to vLLM."""

from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from platform_plugins.hardware import Hardware
from platform_plugins.kernel_choice import choose_kernel


def register_attention_backends(hardware: Hardware) -> None:
    for backend in hardware.attention_backends:
        known = AttentionBackendEnum.__members__.get(backend.name)
        register_backend(known or backend.name, backend.class_path)


def choose_attention_backend(
    hardware: Hardware, requested: AttentionBackendEnum | None, layer: Any
) -> str:
    """The first declared backend that supports `layer`, an AttentionSelectorConfig."""
    names = [backend.name for backend in hardware.attention_backends]
    if requested is not None and requested.name not in names:
        raise ValueError(
            f"--attention-backend {requested.name} does not run on {hardware.name}. "
            f"Use one of: {', '.join(names)}."
        )

    def objection(backend: Any) -> str | None:
        reasons = backend.validate_configuration(
            device_capability=None, **layer._asdict()
        )
        return f"reports {', '.join(reasons)}" if reasons else None

    name = requested.name if requested else None
    return choose_kernel(
        "attention", hardware.attention_backends, name, objection
    ).class_path
