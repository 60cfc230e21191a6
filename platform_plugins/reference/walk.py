"""Runs Transformers' own forward pass, and steps in at each layer and at the head."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from platform_plugins.checks.layers import Comparison, LayerReport, LayerResult
from platform_plugins.reference import Unavailable, attention
from platform_plugins.reference.errors import measure, token_errors
from platform_plugins.reference.layer import LayerRun, judge
from platform_plugins.reference.model import Reference
from platform_plugins.reference.parts import Parts
from platform_plugins.reference.rounding import Jitter
from platform_plugins.reference.served import Call, Served

_HEAD_ELEMENTS_AT_A_TIME = 1 << 24
# Through a whole model, rounding leaves the output nearer than this.
_UNRELATED = 0.5
_BETWEEN_PARTS = "what lies between its parts, such as an activation or a router,"


class _Finished(Exception):
    """Leaves Transformers' forward pass."""


class Walk:
    def __init__(
        self,
        reference: Reference,
        served: Served,
        jitter: Jitter,
        report: LayerReport,
        should_stop: Callable[[], bool],
    ) -> None:
        """Results go into `report` as they come."""
        if served.num_layers != len(reference.layers):
            raise Unavailable("vLLM and Transformers divide it into other layers")
        self._reference, self._served, self._jitter = reference, served, jitter
        self._report, self._should_stop = report, should_stop
        self._calls = next(served.layers)
        self._num_done = 0
        self._is_in_step = True
        """Whether the two models pass the same thing from layer to layer. If not, the
        reference goes its own way, and only parts and the output are compared."""
        self._embedding: Comparison | None = None

    def run(self) -> None:
        model, served = self._reference.model, self._served
        for index, layer in enumerate(self._reference.layers):
            layer.forward = partial(self._layer, index, layer, layer.forward)
        ids = torch.tensor([served.tokens])
        head = model.get_output_embeddings()
        with suppress(_Finished):
            if served.logits is None or head is None:
                output = model.base_model(input_ids=ids, use_cache=False)[0][0]
                self._check_own_way(output)
                return
            head.forward = partial(self._head, head, len(served.logits))
            logits = model(input_ids=ids, use_cache=False).logits
            self._compare_logits(served.logits, *logits)

    def _layer(
        self, index: int, layer: Any, forward: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if index != self._num_done:
            raise Unavailable("the model runs its layers more than once")
        if self._should_stop():
            raise _Finished
        calls, self._calls = self._calls, next(self._served.layers)
        hidden_states = args[0] if args else kwargs.pop("hidden_states")
        if index == 0:
            self._compare_embedding(_stream(calls), hidden_states)
        run = None
        if self._is_in_step:
            with_input = partial(_with_input, forward, args[1:], kwargs)
            result, run = self._run(layer, with_input, calls)
        else:
            result = forward(hidden_states, *args[1:], **kwargs)
        parts = Parts(dict(layer.named_modules()), self._served.fused, self._jitter)
        self._add(str(index), judge(calls, parts, run, self._jitter))
        self._reference.weights.release()
        self._num_done += 1
        return result

    def _run(self, layer: Any, forward: Any, calls: list[Call]) -> tuple[Any, LayerRun]:
        """The result has the served layer's output in place of its own."""
        given = _stream(calls)
        found = _stream(self._calls) if self._calls else self._served.hidden_states
        if given.shape != found.shape:
            raise Unavailable("its layers pass more than one vector for each token")
        # The exact pass is last, since later layers may use what a layer leaves behind.
        with attention.following(layer, self._jitter) as moved, self._jitter:
            jittered = _first(forward(given))
        with attention.following(layer, None) as attended:
            result = forward(given)
        is_routed = any(call.first.kind == "experts" for call in calls)
        exact = _first(result)
        output = measure(_BETWEEN_PARTS, None, found, exact[0], jittered[0], is_routed)
        exact.copy_(found)
        return result, LayerRun(output, attended, moved)

    def _compare_embedding(self, served: torch.Tensor, exact: torch.Tensor) -> None:
        if exact.shape == (1, *served.shape):
            # Twice, for its weights and for the sum with any position's embedding.
            jittered = self._jitter.result(self._jitter.matmul_input(exact[0]))
            kernel = self._served.embedding_kernel
            found = measure("its output", kernel, served, exact[0], jittered)
            if found.is_same_quantity or not found.differs:
                self._add("embedding", found.comparison)
                return
            self._embedding = found.comparison
        self._is_in_step = False

    def _check_own_way(self, output: torch.Tensor) -> None:
        """Says whether being out of step was a fault, or vLLM's way of doing things."""
        if self._is_in_step:
            return
        served = self._served.hidden_states
        error = token_errors(served, output).median().item()
        if error > _UNRELATED and self._embedding:
            self._report.layers.insert(0, LayerResult("embedding", self._embedding))
            return
        self._add("head", Comparison("its input", None, error, _UNRELATED))
        self._report.limitation = (
            "vLLM passes other values between this model's layers than Transformers "
            "does, so only its projections, norms, experts and output are compared"
        )

    def _head(self, head: Any, num_rows: int, x: torch.Tensor) -> torch.Tensor:
        """Exact and jittered logits, as a batch that the model then scales or caps."""
        if not self._is_in_step:
            self._check_own_way(x[0])
            raise _Finished
        x, jitter = x[0, -num_rows:], self._jitter
        both = torch.stack([x, jitter.matmul_input(jitter.result(x))])
        count, width = head.weight.shape
        step = max(_HEAD_ELEMENTS_AT_A_TIME // width, 1)
        pieces = (slice(start, start + step) for start in range(0, count, step))
        logits = torch.cat([both @ head.weight.rows(p).T for p in pieces], dim=-1)
        if head.bias is not None:
            logits = logits + head.bias
        return torch.stack([logits[0], jitter.result(logits[1])])

    def _compare_logits(
        self, served: torch.Tensor, exact: torch.Tensor, jittered: torch.Tensor
    ) -> None:
        # vLLM may pad the vocabulary, and either may mask some of it.
        width = min(served.shape[1], exact.shape[1])
        rows = torch.stack([x[:, :width].float() for x in (served, exact, jittered)])
        rows = rows[..., ~(rows[:2] < -1e30).any(dim=0).any(dim=0)]
        # A number that is added to all of a token's logits changes nothing.
        served, exact, jittered = rows - rows.mean(dim=-1, keepdim=True)
        output = measure(
            "its output", self._served.head_kernel, served, exact, jittered
        )
        parts = Parts(self._outside_layers(), self._served.fused, self._jitter)
        run = LayerRun(output, [], [])
        self._add("head", judge(self._calls, parts, run, self._jitter))

    def _outside_layers(self) -> dict[str, torch.nn.Module]:
        inside = {m for layer in self._reference.layers for m in layer.modules()}
        modules = self._reference.model.named_modules()
        return {name: module for name, module in modules if module not in inside}

    def _add(self, layer: str, worst: Comparison | None) -> None:
        if worst:
            self._report.layers.append(LayerResult(layer, worst))


def _stream(calls: list[Call]) -> torch.Tensor:
    """Whatever a layer does first, it does to the residual stream."""
    if not calls or not calls[0].first.inputs:
        raise Unavailable("a served layer's input could not be recorded")
    return calls[0].first.inputs[0].float().flatten(1)


def _with_input(forward: Any, args: Any, kwargs: Any, x: torch.Tensor) -> Any:
    return forward(x[None].clone(), *args, **kwargs)


def _first(result: Any) -> torch.Tensor:
    return result if torch.is_tensor(result) else result[0]
