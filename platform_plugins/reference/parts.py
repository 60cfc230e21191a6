"""Gives a projection, a norm or the experts the very input that the served one got."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch

from platform_plugins.reference.errors import Measured, measure
from platform_plugins.reference.rounding import Jitter
from platform_plugins.reference.served import Call


class Parts:
    """Of one of Transformers' layers. One that has no served namesake is left out."""

    def __init__(
        self,
        modules: Mapping[str, torch.nn.Module],
        fused: Mapping[str, Sequence[str]],
        jitter: Jitter,
    ) -> None:
        self._modules, self._fused, self._jitter = modules, fused, jitter

    def compare(self, call: Call) -> Iterator[Measured]:
        if not (call.first.inputs and call.first.outputs):
            return
        if call.first.kind == "linear":
            yield from self._projection(call)
        elif call.first.kind == "norm":
            yield from self._norm(call)
        elif call.first.kind == "experts":
            yield from self._experts(call)

    def _projection(self, call: Call) -> Iterator[Measured]:
        name = call.first.name
        if module := self._namesake(name, _is_projection):
            in_features, out_features = _features(module)
            x, y = call.input(0, in_features), call.fused_output(out_features)
            if x is not None and y is not None:
                yield self._measure(name, call, y, module, x[None])
            return
        parent, _, leaf = name.rpartition(".")
        shards = self._fused.get(leaf, ())
        if len(shards) != len(call.first.outputs):
            return
        for index, shard in enumerate(shards):
            if module := self._namesake(f"{parent}.{shard}", _is_projection):
                in_features, out_features = _features(module)
                x, y = call.input(0, in_features), call.output(index, out_features)
                if x is not None and y is not None:
                    yield self._measure(f"{name} ({shard})", call, y, module, x[None])

    def _norm(self, call: Call) -> Iterator[Measured]:
        """On the first rank's share, which for a norm of heads is some of the heads."""
        module = self._namesake(call.first.name, _is_norm)
        x, y = call.first.inputs[0].float(), call.first.outputs[0].float()
        if module and module.weight.shape == x.shape[-1:] and x.shape == y.shape:
            yield self._measure(call.first.name, call, y.flatten(1), module, x[None])

    def _experts(self, call: Call) -> Iterator[Measured]:
        """With the served router's choices, so that a near tie does not matter."""
        module = self._namesake(call.first.name, _is_experts)
        if module is None or len(call.first.inputs) != 3:
            return
        x, ids, weights = call.first.inputs
        y = call.output(0, x.shape[1])
        count = len(module.down_proj)
        fits = x.shape[1] in module.down_proj.shape[1:]
        if y is None or not fits or ids.min() < 0 or ids.max() >= count:
            return
        inputs = x.float(), ids.long(), weights.float()
        found = self._measure(call.first.name, call, y, module, *inputs)
        if found.differs and (expert := _lone_expert(ids, found.wrong_tokens)):
            part = f"{call.first.name} ({expert})"
            found = replace(found, comparison=replace(found.comparison, part=part))
        yield found

    def _measure(
        self, part: str, call: Call, served: torch.Tensor, module: Any, *inputs: Any
    ) -> Measured:
        exact = module(*inputs).reshape(served.shape)
        with self._jitter:
            jittered = module(*inputs).reshape(served.shape)
        return measure(part, call.first.kernel, served, exact, jittered)

    def _namesake(self, name: str, is_of_kind: Callable[[Any], bool]) -> Any:
        """The one module whose name ends most like it, in at least its last word."""

        def likeness(other: str) -> int:
            pairs = zip(name.split(".")[::-1], other.split(".")[::-1], strict=False)
            return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

        scores = {m: likeness(n) for n, m in self._modules.items() if is_of_kind(m)}
        best = max(scores.values(), default=0)
        found = [module for module, score in scores.items() if score == best]
        return found[0] if best and len(found) == 1 else None


def _lone_expert(ids: torch.Tensor, is_wrong: torch.Tensor) -> str | None:
    """The one that had every wrong token, and the fewest right ones."""
    if not is_wrong.any() or is_wrong.all():
        return None
    has = torch.nn.functional.one_hot(ids.long()).any(dim=1)
    suspects = has[is_wrong].all(dim=0).nonzero()[:, 0]
    if not len(suspects):
        return None
    return f"expert {suspects[has[:, suspects].sum(dim=0).argmin()]}"


def _is_projection(module: Any) -> bool:
    """Not a router that extends a projection, and returns its choices too."""
    is_plain = type(module).forward is torch.nn.Linear.forward
    return is_plain or type(module).__name__ in ("Conv1D", "FalconLinear")


def _features(module: Any) -> tuple[int, int]:
    rows, columns = module.weight.shape
    return (columns, rows) if isinstance(module, torch.nn.Linear) else (rows, columns)


def _is_norm(module: Any) -> bool:
    name = type(module).__name__
    has_weight = getattr(module, "weight", None) is not None
    return "Norm" in name and "Gated" not in name and has_weight


def _is_experts(module: Any) -> bool:
    is_stack = getattr(getattr(module, "down_proj", None), "ndim", 0) == 3
    return is_stack and len(inspect.signature(module.forward).parameters) == 3
