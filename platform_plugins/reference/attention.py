"""Follows Transformers' attention through a layer, and holds the served one to it."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from platform_plugins.mixing import replaced
from platform_plugins.reference.errors import Measured, measure
from platform_plugins.reference.rounding import Jitter
from platform_plugins.reference.served import Call

_ATTEND, _ROTATE = "eager_attention_forward", "apply_rotary_pos_emb"


@dataclass(frozen=True)
class Attended:
    again: Callable[..., torch.Tensor]
    """Takes other Q, K and V."""
    shapes: list[torch.Size]
    """Of those, each [1, num_heads, num_tokens, head_size]."""
    output: torch.Tensor


@contextmanager
def following(
    layer: torch.nn.Module, jitter: Jitter | None
) -> Iterator[list[Attended]]:
    """Its modeling file looks the function up in each call."""
    modeling, seen = sys.modules[type(layer).__module__], list[Attended]()

    def attend(
        stock: Any, module: Any, q: Any, k: Any, v: Any, *a: Any, **kw: Any
    ) -> Any:
        def again(*inputs: torch.Tensor) -> torch.Tensor:
            return stock(module, *inputs, *a, **kw)[0][0].flatten(1)

        inputs = [jitter.cached(x) if jitter else x for x in (q, k, v)]
        result = stock(module, *inputs, *a, **kw)
        seen.append(Attended(again, [x.shape for x in inputs], result[0][0].flatten(1)))
        return result

    with ExitStack() as stack:
        if stock := getattr(modeling, _ATTEND, None):
            stack.enter_context(replaced(modeling, _ATTEND, partial(attend, stock)))
        # A served model that runs this file's code may have put our kernel there.
        if rotate := getattr(modeling, _ROTATE, None):
            stack.enter_context(replaced(modeling, _ROTATE, inspect.unwrap(rotate)))
        yield seen


def compare_output(call: Call, exact: Attended, jittered: Attended) -> Measured | None:
    """From the layer's input on, so it takes in whatever comes before attention."""
    served = call.output(0, exact.output.shape[1]) if call.first.outputs else None
    if served is None or served.shape != exact.output.shape:
        return None
    name, kernel = call.first.name, call.first.kernel
    return measure(name, kernel, served, exact.output, jittered.output)


def is_right_for_its_input(call: Call, exact: Attended, jitter: Jitter) -> bool:
    inputs = []
    for index, (_, num_heads, _, head_size) in enumerate(exact.shapes):
        has_it = index < len(call.first.inputs)
        x = call.input(index, num_heads * head_size) if has_it else None
        if x is None:
            return False
        inputs.append(x.view(1, -1, num_heads, head_size).transpose(1, 2))
    right = Attended(exact.again, exact.shapes, exact.again(*inputs))
    with jitter:
        moved = exact.again(*map(jitter.cached, inputs))
    found = compare_output(call, right, Attended(exact.again, exact.shapes, moved))
    return found is not None and not found.differs
