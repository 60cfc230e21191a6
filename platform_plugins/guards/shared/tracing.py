"""Measures what enters and leaves each layer of an uncompiled forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from platform_plugins.kernel_choice import choice_of
from platform_plugins.kernels.maxima import row_maxima
from platform_plugins.mixing import replaced

ATTENTIONS = (Attention, MLAAttention)
TOO_LARGE = 2.0**63
"""Its square overflows even float32, and a norm then gives zeros."""


class Kind(Enum):
    NORM = auto()
    LINEAR = auto()
    ATTENTION = auto()
    EXPERTS = auto()


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    kind: Kind
    module: Any

    @property
    def base(self) -> Any:
        """The layer under any LoRA wrapper."""
        return getattr(self.module, "base_layer", self.module)

    @property
    def is_latent(self) -> bool:
        return isinstance(self.module, MLAAttention)

    @property
    def kernel(self) -> str:
        return choice_of(self.base).kernel


@dataclass
class Call:
    """One layer's turn. Each peak is float32 [num_rows]: see `row_peaks`."""

    layer: Layer
    input_width: int
    input_peaks: list[torch.Tensor]
    output_widths: list[int] = field(default_factory=list)
    """A fused layer's shards, such as Q, K and V, count as outputs of their own."""
    output_peaks: list[torch.Tensor] = field(default_factory=list)


def find_layers(model: torch.nn.Module, attention: dict[str, Any]) -> list[Layer]:
    """`attention` is vLLM's own list, since not every model holds those as modules."""
    layers = [
        Layer(name, Kind.ATTENTION, module)
        for name, module in attention.items()
        if isinstance(module, ATTENTIONS)
    ]
    # MLA calls this one itself, on the cache's rows, and keeps copies of its weights.
    absorbed = {layer.module.kv_b_proj for layer in layers if layer.is_latent}
    for name, module in model.named_modules():
        if isinstance(module, RoutedExperts):
            layers.append(Layer(module.layer_name, Kind.EXPERTS, module))
        elif name.endswith(".base_layer") or module in absorbed:
            continue
        elif isinstance(getattr(module, "base_layer", module), _LINEARS):
            layers.append(Layer(name, Kind.LINEAR, module))
        elif epsilon_name(module) and "Gated" not in type(module).__name__:
            layers.append(Layer(name, Kind.NORM, module))
    return layers


_ENTRANCES = {
    Kind.EXPERTS: ["apply", "apply_monolithic"],
    # Qwen3.5 on a GPU has norms that take in the all-reduce before them.
    Kind.NORM: ["forward", "forward_fused", "forward_reduced"],
}
_LINEARS = (LinearBase, torch.nn.Linear)
# Elements measured at a time: vLLM leaves no memory for a copy of a whole activation.
_PIECE = 1 << 22


def epsilon_name(module: torch.nn.Module) -> str | None:
    if not any("Norm" in cls.__name__ for cls in type(module).__mro__):
        return None
    return next((n for n in ("variance_epsilon", "eps") if n in vars(module)), None)


def row_peaks(x: torch.Tensor, num_rows: int) -> torch.Tensor:
    """Each token's largest magnitude. Inf wins over NaN, since it means overflow."""
    rows = x.reshape(num_rows if x.numel() % num_rows == 0 else 1, -1)
    peaks = [_peaks(piece) for piece in rows.split(max(_PIECE // len(rows), 1), dim=1)]
    whole = peaks[0] if len(peaks) == 1 else _peaks(torch.stack(peaks, dim=1))
    return whole.expand(num_rows)


def _peaks(rows: torch.Tensor) -> torch.Tensor:
    rows = rows.abs()
    return torch.where(rows.isinf().any(dim=1), torch.inf, row_maxima(rows).float())


@contextmanager
def record(
    layers: Sequence[Layer], num_rows: Callable[[], int]
) -> Iterator[list[Call]]:
    """The calls made inside, in order. Nothing is read from the device."""
    calls: list[Call] = []
    with intercept(layers, partial(_watched, calls, num_rows)):
        yield calls


@contextmanager
def intercept(layers: Sequence[Layer], wrapper: Callable[..., Any]) -> Iterator[None]:
    """The wrapper takes the layer and its method, and then the method's arguments."""
    with ExitStack() as stack:
        for layer in layers:
            owner = layer.module
            if layer.kind is Kind.EXPERTS:
                owner = owner.quant_method
            for method in _ENTRANCES.get(layer.kind, ["forward"]):
                if (run := getattr(owner, method, None)) is not None:
                    wrapped = partial(wrapper, layer, run)
                    stack.enter_context(replaced(owner, method, wrapped))
        yield


def _watched(
    calls: list[Call],
    num_rows: Callable[[], int],
    watched: Layer,
    run: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    inputs = inputs_of(watched, args, kwargs)
    # Measured first, since fused norms overwrite their inputs.
    peaks = [row_peaks(x, num_rows()) for x in inputs]
    call = Call(watched, inputs[0].shape[-1] if inputs else 0, peaks)

    earlier = len(calls)
    result = run(*args, **kwargs)
    if len(calls) > earlier and calls[-1].layer is watched:
        return result  # one entrance led to another
    outputs = float_tensors(result if isinstance(result, tuple) else [result])
    if watched.kind is Kind.LINEAR and outputs:
        outputs = shards_of(watched, outputs[0])
    call.output_widths = [y.shape[-1] for y in outputs]
    call.output_peaks = [row_peaks(y, num_rows()) for y in outputs]
    calls.append(call)
    return result


def inputs_of(layer: Layer, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Attention has Q, K and V, and a norm may have a residual."""
    count = {Kind.ATTENTION: 3, Kind.NORM: 2}.get(layer.kind, 1)
    return float_tensors([*args, *kwargs.values()])[:count]


def shards_of(linear: Layer, output: torch.Tensor) -> list[torch.Tensor]:
    sizes = [n for n in getattr(linear.base, "output_partition_sizes", []) if n]
    is_fused = sum(sizes) == output.shape[-1]
    return list(output.split(sizes, dim=-1)) if is_fused else [output]


def float_tensors(values: Sequence[object]) -> list[torch.Tensor]:
    tensors = (
        v for v in values if isinstance(v, torch.Tensor) and v.ndim and v.numel()
    )
    return [x for x in tensors if x.is_floating_point() and x.element_size() > 1]
