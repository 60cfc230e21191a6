"""Other kernels that an engine could start with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum

from platform_plugins.guards.tracing import Kind, Layer
from platform_plugins.host import host
from platform_plugins.options import CONFIG_KEY, options_of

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

    def change(self, config: Any) -> tuple[object, str, object]:
        """The object in the configuration, its attribute and the new value."""
        if self.option == "attention-backend":
            return config.attention_config, "backend", AttentionBackendEnum[self.value]
        if self.option == "kv-cache-dtype":
            return config.cache_config, "cache_dtype", self.value
        options = options_of(config).model_copy(update={"gemm_kernel": self.value})
        return config.device_config, CONFIG_KEY, options


def has_narrow_cache(config: Any) -> bool:
    return config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16")


def remedies(config: Any, layers: Sequence[Layer]) -> Iterator[Remedy]:
    hardware, model = host().hardware(), config.model_config
    attention = sorted({x.kernel for x in layers if x.kind is Kind.ATTENTION})
    gemms = sorted({x.kernel for x in layers if x.kind in (Kind.LINEAR, Kind.EXPERTS)})

    def others(option: str, names: list[str], used: list[str], asked: object) -> Any:
        unused = [name for name in names if name not in used][:_MOST_OF_A_KIND]
        return [Remedy(option, name, used, not asked) for name in unused if used]

    asked = config.attention_config.backend
    yield from others("attention-backend", host().safe_attention(), attention, asked)
    kernels = hardware.quantized_gemms if model.quantization else hardware.dense_gemms
    names = [kernel.name for kernel in kernels]
    yield from others("gemm-kernel", names, gemms, options_of(config).gemm_kernel)
    if has_narrow_cache(config):
        dtype = config.cache_config.cache_dtype
        yield Remedy("kv-cache-dtype", "auto", [f"the {dtype} KV cache"], False)
