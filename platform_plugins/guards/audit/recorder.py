"""Records what each part of the model computes for one request, on one rank.

It keeps the layers in files, so that memory does not grow with the model's depth.
"""

from __future__ import annotations

import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from platform_plugins.guards.shared.held_model import HeldModel
from platform_plugins.guards.shared.sites import Value
from platform_plugins.guards.shared.tracing import (
    Kind,
    Layer,
    float_tensors,
    inputs_of,
    intercept,
    shards_of,
)
from platform_plugins.guards.shared.widener import Widener
from platform_plugins.log import get_logger
from platform_plugins.mixing import Stock, replaced
from platform_plugins.reference.served import RankCall

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

logger = get_logger(__name__)

AFTER_LAYERS = -1
_LAYER_NUMBER = re.compile(r"(?:^|\.)(\d+)\.")


class Recorder:
    def __init__(
        self, runner: GPUModelRunner, prompt: list[int], widener: Widener | None
    ) -> None:
        self._runner, self._prompt, self._widener = runner, prompt, widener
        self._model = HeldModel.of(runner)
        self._folder = tempfile.TemporaryDirectory(prefix="vllm-platform-")
        self._request: str | None = None
        self._batches: list[Any] = []
        self._starts: list[int] = []
        """Each step's first position. One that follows a wrong draft goes back."""
        self._tokens: list[torch.Tensor] = []
        self._outputs: list[torch.Tensor] = []
        self._files: dict[int, dict[int, Path]] = defaultdict(dict)
        """By layer and step."""
        self._layer: int | None = None
        self._calls: list[RankCall] = []
        self._is_in_a_call = False
        self.failure: str | None = None
        self._hooks = ExitStack()
        execute = partial(self._execute, runner.execute_model)
        self._hooks.enter_context(replaced(runner, "execute_model", execute))

    def stop(self) -> None:
        self._hooks.close()
        if not self._starts:
            self.failure = self.failure or "its request did not run"

    def delete_files(self) -> None:
        self._folder.cleanup()

    @property
    def layers(self) -> set[int]:
        return set(self._files)

    @property
    def tokens(self) -> list[int]:
        return self._joined(self._tokens).tolist()

    @property
    def hidden_states(self) -> torch.Tensor:
        return self._joined(self._outputs)

    def calls_of(self, layer: int) -> list[RankCall]:
        """Those that every step made alike."""
        files = self._files.get(layer, {}).values()
        steps = [_by_turn(torch.load(file, weights_only=False)) for file in files]
        if len(steps) != len(self._starts):
            return []
        calls = []
        for turn, call in steps[0].items():
            if all(turn in step for step in steps):
                inputs = zip(*(step[turn].inputs for step in steps), strict=True)
                outputs = zip(*(step[turn].outputs for step in steps), strict=True)
                call = replace(call, inputs=list(map(self._joined, inputs)))
                calls.append(replace(call, outputs=list(map(self._joined, outputs))))
        return calls

    def _joined(self, steps: Sequence[torch.Tensor]) -> torch.Tensor:
        whole = steps[0][:0]
        for start, rows in zip(self._starts, steps, strict=True):
            whole = torch.cat([whole[:start], rows])
        return whole

    def _execute(self, stock: Stock, step: SchedulerOutput, *a: Any, **kw: Any) -> Any:
        for new in step.scheduled_new_reqs:
            if new.prompt_token_ids == self._prompt and not new.num_computed_tokens:
                self._request = self._request or new.req_id
        if self.failure or self._request not in step.num_scheduled_tokens:
            return stock(step, *a, **kw)
        module = self._model.module
        with (
            self._model.uncompiled_step() as self._batches,
            intercept(self._model.layers, self._call),
            replaced(module, "forward", partial(self._forward, module.forward)),
        ):
            return stock(step, *a, **kw)

    def _forward(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        self._carefully(self._begin_step)
        output = stock(*args, **kwargs)
        self._carefully(self._end_step, output)
        return output

    def _call(self, layer: Layer, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_a_call and self._calls[-1].name == layer.name:
            return stock(*args, **kwargs)  # one entrance led to another
        # First, since fused norms overwrite their inputs.
        call = self._carefully(self._begin_call, layer, args, kwargs)
        self._is_in_a_call = call is not None
        result = stock(*args, **kwargs)
        self._is_in_a_call = False
        if call:
            self._carefully(self._end_call, layer, call, result)
        return result

    def _carefully(self, record: Callable[..., Any], *args: Any) -> Any:
        """An exception in the middle of a step would end the engine."""
        try:
            return None if self.failure else record(*args)
        except Exception as error:
            logger.warning("The model's layers were not recorded.", exc_info=error)
            self.failure = f"recording raised {type(error).__name__}: {error}"
            return None

    def _begin_step(self) -> None:
        batch = self._batches[-1]
        index = batch.req_ids.index(self._request)
        self._rows = slice(*batch.query_start_loc_np[index : index + 2].tolist())
        self._starts.append(int(batch.positions[self._rows.start]))
        self._tokens.append(batch.input_ids[self._rows].to("cpu", copy=True))
        self._layer = None if self._model.is_first_stage else AFTER_LAYERS

    def _end_step(self, output: Any) -> None:
        self._save_layer()
        if self._model.is_last_stage:
            hidden_states = output[0] if isinstance(output, tuple) else output
            self._outputs.append(hidden_states[self._rows].to("cpu", copy=True))

    def _begin_call(self, layer: Layer, args: Any, kwargs: Any) -> RankCall | None:
        found = _LAYER_NUMBER.search(layer.name)
        if found is None and self._layer is None:
            return None  # a part of the embedding
        if (number := int(found[1]) if found else AFTER_LAYERS) != self._layer:
            self._save_layer()
            self._layer = number
        given = inputs_of(layer, args, kwargs)
        inputs = self._own_rows(given, self._moves(layer, "inputs"))
        if layer.kind is Kind.EXPERTS and "topk_ids" in kwargs:
            inputs += self._own_rows([kwargs["topk_ids"], kwargs["topk_weights"]], [])
        is_summed = getattr(
            layer.base, "reduce_results", layer.kind is not Kind.EXPERTS
        )
        kind: Any = layer.kind.name.lower()
        call = RankCall(
            layer.name, kind, layer.kernel, inputs, is_partial=not is_summed
        )
        self._calls.append(call)
        return call

    def _end_call(self, layer: Layer, call: RankCall, result: Any) -> None:
        results = float_tensors(result if isinstance(result, tuple) else [result])
        if layer.kind is Kind.LINEAR and results:
            whole, *bias = results  # a bias that it leaves for its caller to add
            if bias and not call.is_partial:
                whole = whole + bias[0]
            results = shards_of(layer, whole)
        call.outputs = self._own_rows(results, self._moves(layer, "outputs"))
        if layer.kind is Kind.NORM and len(call.inputs) == 2:
            call.inputs = [_normalized_by(call)]

    def _own_rows(
        self, tensors: list[torch.Tensor], moves: list[Value]
    ) -> list[torch.Tensor]:
        """Copies on the host. Empty if one of them is not laid out by tokens."""
        batch, rows = self._batches[-1], []
        counts = batch.num_tokens, batch.num_tokens_after_padding
        for index, x in enumerate(tensors):
            if x.ndim > 2 and len(x) == 1 and x.shape[1] in counts:
                x = x[0]  # Transformers' layers take a batch of one
            if len(x) not in counts or x.ndim < 2:
                return []
            x = x[self._rows].to("cpu", copy=True)
            if self._widener and index < len(moves):
                x = x.float() * 2.0 ** moves[index].shift(self._widener.plan)
            rows.append(x)
        return rows

    def _moves(self, layer: Layer, side: str) -> list[Value]:
        """How headroom has moved its inputs or outputs."""
        is_moved = self._widener is not None and self._widener.plan
        role = (
            self._widener.structure.get(layer) if self._widener and is_moved else None
        )
        return getattr(role, side) if role else []

    def _save_layer(self) -> None:
        if not self._calls or self._layer is None:
            return
        files, step = self._files[self._layer], len(self._starts)
        if step in files:
            self.failure = "the model runs its layers more than once"
        files[step] = Path(self._folder.name, f"{self._layer}-{step}")
        torch.save(self._calls, files[step])
        self._calls = []


def _normalized_by(norm: RankCall) -> torch.Tensor:
    """A fused norm adds the residual first, and returns the sum. Cohere's takes a
    residual too, but only hands it back."""
    x, residual = (tensor.float() for tensor in norm.inputs)
    if len(norm.outputs) < 2:
        return x
    is_handed_back = torch.equal(norm.outputs[1].float(), residual)
    return x if is_handed_back and x.norm() > residual.norm() / 100 else norm.outputs[1]


def _by_turn(calls: list[RankCall]) -> dict[tuple[object, ...], RankCall]:
    turns, by_turn = Counter[str](), {}
    for call in calls:
        turns[call.name] += 1
        shapes = [x.shape[1:] for x in (*call.inputs, *call.outputs)]
        by_turn[call.name, turns[call.name], *shapes] = call
    return by_turn
