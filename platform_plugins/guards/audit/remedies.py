"""Other kernels that an engine could start with."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum

from platform_plugins.attention.registry import suits_all
from platform_plugins.guards.audit.scope import has_narrow_cache
from platform_plugins.guards.shared.tracing import Kind, Layer
from platform_plugins.host import host
from platform_plugins.kernel_choice import choice_of
from platform_plugins.options import CONFIG_KEY, options_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Each one costs a start of the engine.
_MOST_OF_A_KIND = 2


@dataclass(frozen=True)
class Remedy:
    option: str
    value: str
    suspects: list[str]
    """The kernels that it would replace."""
    is_automatic: bool
    """Whether they were chosen for the user, and not by the user."""

    @property
    def flag(self) -> str:
        return f"--{self.option} {self.value}"

    def change(self, config: VllmConfig) -> tuple[object, str, object]:
        """The object in the configuration, its attribute and the new value."""
        if self.option == "attention-backend":
            return config.attention_config, "backend", AttentionBackendEnum[self.value]
        if self.option == "kv-cache-dtype":
            return config.cache_config, "cache_dtype", self.value
        options = options_of(config).model_copy(update={"gemm_kernel": self.value})
        return config.device_config, CONFIG_KEY, options


def remedies(config: VllmConfig, layers: Sequence[Layer]) -> Iterator[Remedy]:
    """Only those that every layer can take, and that change some layer's kernel."""
    yield from _other_attention(config, [x for x in layers if x.kind is Kind.ATTENTION])
    gemms = [x.base for x in layers if x.kind in (Kind.LINEAR, Kind.EXPERTS)]
    yield from _other_gemms(config, gemms)
    if has_narrow_cache(config):
        dtype = config.cache_config.cache_dtype
        yield Remedy("kv-cache-dtype", "auto", [f"the {dtype} KV cache"], False)


def _other_attention(config: VllmConfig, layers: Sequence[Layer]) -> Iterator[Remedy]:
    if not layers:
        return
    suspects = sorted({layer.kernel for layer in layers})
    # One of our backends may have given way to another's kernel.
    used = {*suspects, *(x.module.get_attn_backend().get_name() for x in layers)}
    names = [n for n in host().safe_attention() if n not in used and suits_all(n)]
    is_automatic = config.attention_config.backend is None
    for name in names[:_MOST_OF_A_KIND]:
        yield Remedy("attention-backend", name, suspects, is_automatic)


def _other_gemms(config: VllmConfig, layers: Sequence[Any]) -> Iterator[Remedy]:
    hardware, model = host().hardware(), config.model_config
    kernels = hardware.quantized_gemms if model.quantization else hardware.dense_gemms
    names = [kernel.name for kernel in kernels]
    suitable, used = set(names), set()
    for layer in layers:
        choice = choice_of(layer)
        if choice.kernel in names:
            suitable &= {choice.kernel, *choice.alternatives}
            used.add(choice.kernel)
        elif getattr(layer, "can_be_packed", False):
            used.add(choice.kernel)
    others = [name for name in names if name in suitable and used - {name}]
    is_automatic = options_of(config).gemm_kernel is None
    for name in others[:_MOST_OF_A_KIND]:
        yield Remedy("gemm-kernel", name, sorted(used - {name}), is_automatic)
