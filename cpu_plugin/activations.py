"""Operators that vLLM's activation layers look up on any CPU when they are built."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
}

_library = torch.library.Library("_C", "FRAGMENT")


def define_missing_activations() -> None:
    for name, activation in _ACTIVATIONS.items():
        if not hasattr(torch.ops._C, name):
            _library.define(f"{name}(Tensor(a!) out, Tensor input) -> ()")
            _library.impl(name, partial(_write, activation), "CPU")


def _write(
    activation: Callable[[torch.Tensor], torch.Tensor],
    out: torch.Tensor,
    x: torch.Tensor,
) -> None:
    out.copy_(activation(x))
