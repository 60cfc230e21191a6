"""Hands a declaration's attention backends to vLLM, and chooses among vLLM's list."""

from functools import partial
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from platform_plugins.hardware import Hardware
from platform_plugins.kernel_choice import choose

_layers: list[Any] = []


def register_attention_backends(hardware: Hardware) -> None:
    for backend in hardware.attention_backends:
        known = AttentionBackendEnum.__members__.get(backend.name)
        register_backend(known or backend.name, backend.class_path)


def choose_among_registered(
    names: list[str], layer: Any, why: str, job: str = "attention"
) -> str:
    """The path of the first backend that supports an AttentionSelectorConfig."""
    choice = choose(job, names, partial(_objection, layer=layer), why=why)
    return str(AttentionBackendEnum[choice.kernel].get_path())


def note_layer(layer: Any) -> None:
    """vLLM has asked the platform for a backend for this AttentionSelectorConfig."""
    _layers.append(layer)


def suits_all(name: str) -> bool:
    return not any(_objection(name, layer) for layer in _layers)


def any_suits(names: list[str], layer: Any) -> bool:
    return not all(_objection(name, layer) for name in names)


def _objection(name: str, layer: Any) -> str | None:
    try:
        backend = AttentionBackendEnum[name].get_class()
    except ImportError as error:
        return f"cannot be imported ({error})"
    reasons = backend.validate_configuration(
        device_capability=current_platform.get_device_capability(), **layer._asdict()
    )
    return f"reports {', '.join(reasons)}" if reasons else None
