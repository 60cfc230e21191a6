"""Measures what rounding does to a layer: it runs again, with every result jittered."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from platform_plugins.reference import Unavailable
from platform_plugins.reference.formats import settings_named

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Cards multiply float32 in TF32, and kernels approximate GELU and RoPE about as finely.
_FINEST = 2.0**-10
# Kernels for GGUF may round activations or weights to 8-bit integers, in small blocks.
_IN_BLOCKS = 2.0**-6
_FLOAT8, _FLOAT4 = 2.0**-3, 2.0**-1
_REQUANTIZING = ("VLLM_HUMMING_ONLINE_QUANT_CONFIG", "VLLM_HUMMING_INPUT_QUANT_CONFIG")
_ROUNDED = {
    *("add", "mul", "matmul", "bmm", "baddbmm", "conv1d"),
    *("layer_norm", "rms_norm", "gelu", "silu"),
}


@dataclass(frozen=True)
class Rounding:
    """Each spacing is that of neighbouring values, as a share of their size."""

    spacing: float
    smallest: float
    """Below this, values are no closer together."""
    matmul_spacing: float
    """Of a projection's input. It stands for that of its weights too."""
    has_int8_inputs: bool
    cache_spacing: float

    @classmethod
    def of(
        cls, config: VllmConfig, settings: Mapping[str, Any], headroom: float
    ) -> Rounding:
        """`headroom` is the largest factor by which it has made values smaller."""
        limits = torch.finfo(config.model_config.dtype)
        spacing = max(limits.eps, _FINEST)
        matmul_spacing, has_int8_inputs = _of_matmuls(config, settings)
        return cls(
            spacing,
            limits.smallest_normal * headroom,
            max(spacing, matmul_spacing),
            has_int8_inputs,
            _of_cache(config.cache_config.cache_dtype),
        )


def _of_matmuls(config: VllmConfig, settings: Mapping[str, Any]) -> tuple[float, bool]:
    method = config.model_config.quantization or ""
    inputs = list(filter(None, settings_named("input_activations", settings)))
    weights = list(filter(None, settings_named("weights", settings)))
    has_int8 = any(x.get("type") == "int" for x in inputs)
    if set_now := next(filter(os.environ.get, _REQUANTIZING), None):
        raise Unavailable(f"it cannot tell how {set_now} rounds")
    if config.model_config.quantization_config and (settings or "fp8" not in method):
        raise Unavailable("it cannot tell how weights that are quantized anew round")
    if method.endswith("gguf"):
        return _IN_BLOCKS, has_int8
    if method and not settings and "fp8" not in method:
        raise Unavailable(f"it cannot tell how --quantization {method} rounds")
    if "fp4" in method or any(x.get("num_bits") == 4 for x in inputs):
        return _FLOAT4, has_int8
    has_floats = any(x.get("type") == "float" for x in (*inputs, *weights))
    if has_floats or "fp8" in method or "modelopt" in method:
        return _FLOAT8, has_int8
    return 0, has_int8


def _of_cache(dtype: str) -> float:
    if dtype in ("auto", "float16", "bfloat16"):
        return 0
    if not dtype.startswith(("fp8", "int8")):
        raise Unavailable(f"a {dtype} KV cache approximates the keys and values")
    return 2 * _FLOAT8 if "e5m2" in dtype else _FLOAT8


class Jitter(TorchFunctionMode):
    """Inside it, results move by up to half a spacing. True rounding would not do,
    since the served input has been rounded already, and would not move."""

    def __init__(self, rounding: Rounding) -> None:
        super().__init__()
        self._rounding = rounding
        self._chance = torch.Generator().manual_seed(0)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_projection = function in (functional.linear, torch.addmm)
        if is_projection:
            index = 1 if function is torch.addmm else 0
            args = (*args[:index], self.matmul_input(args[index]), *args[index + 1 :])
        result = function(*args, **(kwargs or {}))
        if is_projection:
            return self.result(result)
        if getattr(function, "__name__", "") in _ROUNDED and result.is_floating_point():
            return result * (1 + self._steps(result) * self._rounding.spacing)
        return result

    def result(self, x: torch.Tensor) -> torch.Tensor:
        return self._moved(x, self._rounding.spacing, self._rounding.smallest)

    def matmul_input(self, x: torch.Tensor) -> torch.Tensor:
        x = self._moved(x, self._rounding.matmul_spacing, self._rounding.smallest)
        if self._rounding.matmul_spacing > self._rounding.spacing:
            # A weight's error is the same for all tokens, so attention keeps it.
            channels = x.new_empty(x.shape[-1])
            x = x * (1 + self._steps(channels) * self._rounding.matmul_spacing)
        if self._rounding.has_int8_inputs:
            x = x + self._steps(x) * x.abs().amax(dim=-1, keepdim=True) / 127
        return x

    def cached(self, x: torch.Tensor) -> torch.Tensor:
        smallest = torch.finfo(torch.float8_e4m3fn).smallest_normal
        return self.result(self._moved(x, self._rounding.cache_spacing, smallest))

    def _moved(self, x: torch.Tensor, spacing: float, smallest: float) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            return x + self._steps(x) * spacing * x.abs().clamp(min=smallest)

    def _steps(self, x: torch.Tensor) -> torch.Tensor:
        return torch.rand(x.shape, generator=self._chance) - 0.5
