"""Hands a declaration's attention backends to vLLM, and chooses among vLLM's list."""

from typing import Any

from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from platform_plugins.hardware import Hardware
from platform_plugins.kernel_choice import choose


def register_attention_backends(hardware: Hardware) -> None:
    for backend in hardware.attention_backends:
        known = AttentionBackendEnum.__members__.get(backend.name)
        register_backend(known or backend.name, backend.class_path)


def choose_among_registered(
    names: list[str], layer: Any, why: str, job: str = "attention"
) -> str:
    """The path of the first backend that supports an AttentionSelectorConfig."""
    capability = current_platform.get_device_capability()

    def objection(name: str) -> str | None:
        try:
            backend = AttentionBackendEnum[name].get_class()
        except ImportError as error:
            return f"cannot be imported ({error})"
        reasons = backend.validate_configuration(
            device_capability=capability, **layer._asdict()
        )
        return f"reports {', '.join(reasons)}" if reasons else None

    return str(
        AttentionBackendEnum[choose(job, names, objection, why=why).kernel].get_path()
    )
