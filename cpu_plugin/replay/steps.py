"""Which of a model's steps are recorded, and when the recordings go out of date.

As with vLLM's full CUDA graphs, a recording serves the steps of one size that read no
prompt: for those, vLLM's models promise one path. Attention's plan and the gated delta
rule are left out of it, and run as Python.
"""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.attention import (
    Attention,
    get_attention_context,
)
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.attention.backend import AttentionType
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from cpu_plugin.native import library
from cpu_plugin.native.attention import Plan
from cpu_plugin.native.conformance import NATIVE_PAGED
from cpu_plugin.replay.tape import Tape, unrecorded
from platform_plugins.kernel_choice import choice_of, log_choice
from platform_plugins.mixing import replaced

# Past this, the arithmetic hides the Python.
MAX_TOKENS = 32
MAX_BYTES = 256 << 20
# Recording and checking cost about what this many replays save.
STEPS_BEFORE_RECORDING = 8
_JOB = "decode steps"

Inputs = dict[str, torch.Tensor | None]


@dataclass
class Recording:
    tape: Tape
    inputs: dict[str, torch.Tensor]
    output: torch.Tensor
    checked: bool = False

    def play(self, inputs: Inputs) -> torch.Tensor | None:
        for name, tensor in self.inputs.items():
            tensor.copy_(inputs[name])  # type: ignore[arg-type]
        return self.output.clone() if self.tape.play() else None


class Replay:
    def __init__(self, vllm_config: VllmConfig) -> None:
        self._layers = vllm_config.compilation_config.static_forward_context
        self._recordings: dict[Hashable, Recording] = {}
        self._seen: Counter[Hashable] = Counter()
        self._num_hooks = RemovableHandle.next_id
        self._ruled_out = _obstacle(vllm_config)
        self._stopped = self._decoding = self._on_trial = False
        if self._ruled_out:
            self._stop(self._ruled_out)

    def forget(self) -> None:
        """Call it when the model may change."""
        self._recordings.clear()
        self._seen.clear()
        self._stopped = bool(self._ruled_out)

    @contextmanager
    def stepping(self, runner: GPUModelRunner) -> Iterator[None]:
        if self._ruled_out:
            yield
            return
        prepare = partial(self._prepare_inputs, runner.prepare_inputs)
        forward = partial(self._forward, runner.model.forward)
        with (
            replaced(runner, "prepare_inputs", prepare),
            replaced(runner.model, "forward", forward),
        ):
            yield

    def _prepare_inputs(self, prepare: Callable[..., InputBatch], *args: Any) -> Any:
        batch = prepare(*args)
        self._decoding = not batch.has_prefill
        return batch

    def _forward(self, forward: Callable[..., Any], **inputs: Any) -> Any:
        if self._num_hooks != RemovableHandle.next_id:
            self._num_hooks = RemovableHandle.next_id
            self.forget()
        if self._stopped or not self._decoding or (shapes := _shapes(inputs)) is None:
            return forward(**inputs)
        if (recording := self._recordings.get(shapes)) is None:
            self._seen[shapes] += 1
            if self._seen[shapes] > STEPS_BEFORE_RECORDING and self._can_record():
                return self._record(forward, inputs, shapes)
            return forward(**inputs)
        self._on_trial = not recording.checked
        if (played := recording.play(inputs)) is None:
            return forward(**inputs)  # which raises the error by its name
        if recording.checked:
            return played
        # The trial advanced no state, and this only writes its slots again.
        output = forward(**inputs)
        if torch.equal(played.view(torch.uint8), output.contiguous().view(torch.uint8)):
            recording.checked = True
            log_choice(_JOB, "replay", "it matches the model bit for bit")
        else:
            self._stop("a replay differed from the model")
        return output

    def _can_record(self) -> bool:
        kept = sum(recording.tape.num_bytes for recording in self._recordings.values())
        return kept < MAX_BYTES and sys.getprofile() is None

    def _record(
        self, forward: Callable[..., Any], inputs: Inputs, shapes: Hashable
    ) -> Any:
        tape, self._on_trial = Tape(), False
        copies = {name: x.clone() for name, x in inputs.items() if x is not None}
        plans: set[Plan] = set()
        with ExitStack() as stack:
            for layer in self._layers.values():
                if isinstance(layer, Attention) and _is_planned(layer):
                    plan = partial(_plan_each_step, tape, plans, layer, layer.impl.plan)
                    stack.enter_context(replaced(layer.impl, "plan", plan))
                elif isinstance(layer, Attention):
                    attend = partial(_attend_whole, tape, layer.impl.forward)
                    stack.enter_context(replaced(layer.impl, "forward", attend))
                elif _has_native_state(layer):
                    advance = partial(self._advance_whole, tape, layer.advance)
                    stack.enter_context(replaced(layer, "advance", advance))
            with tape.recording():
                output = forward(**inputs | copies)
        if tape.flaw or not isinstance(output, torch.Tensor):
            self._stop(tape.flaw or "it has several outputs")
            return output
        self._recordings[shapes] = Recording(tape, copies, output)
        return output.clone()

    def _advance_whole(
        self, tape: Tape, advance: Callable[..., None], *tensors: Any
    ) -> None:
        tape.call_whole(lambda: advance(*tensors, commit=not self._on_trial))

    def _stop(self, why: str) -> None:
        self._stopped = True
        self._recordings.clear()
        log_choice(_JOB, "the model's own code", why)


def _is_planned(layer: Attention) -> bool:
    is_paged = layer.attn_type == AttentionType.DECODER
    return is_paged and choice_of(layer).kernel == NATIVE_PAGED.name


def _plan_each_step(
    tape: Tape,
    plans: set[Plan],
    layer: Attention,
    make: Callable[..., Plan],
    *args: Any,
) -> Plan:
    """Layers of one kind share a plan, so the first of them renews it for all."""

    def renew() -> None:
        step, _, kv_cache, _ = get_attention_context(layer.layer_name)
        plan.follow(make(step, kv_cache))

    with unrecorded():
        plan = make(*args)
    if plan not in plans:
        plans.add(plan)
        tape.call_whole(renew)
    return plan


def _attend_whole(
    tape: Tape,
    forward: Callable[..., Any],
    layer: Attention,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *_cache_and_step: Any,
    **outputs: Any,
) -> None:
    def attend() -> None:
        step, _, kv_cache, _ = get_attention_context(layer.layer_name)
        forward(layer, query, key, value, kv_cache, step, **outputs)

    tape.call_whole(attend)


def _shapes(inputs: dict[str, Any]) -> Hashable | None:
    """None for a step that is not to be recorded."""
    given = {name: x for name, x in inputs.items() if x is not None}
    if not all(isinstance(x, torch.Tensor) for x in given.values()):
        return None
    if given["positions"].shape[-1] > MAX_TOKENS:
        return None
    return tuple((name, x.shape, x.dtype) for name, x in given.items())


def _has_native_state(layer: object) -> bool:
    # Importing the class would import vLLM's Mamba layers for every model.
    return getattr(layer, "is_native", False)


def _can_be_recorded(layer: Any) -> bool:
    if isinstance(layer, Attention):
        return layer.attn_backend.forward_includes_kv_cache_update
    return isinstance(layer, MoERunner) or _has_native_state(layer)


def _obstacle(config: VllmConfig) -> str | None:
    layers = config.compilation_config.static_forward_context.values()
    reasons = {
        "--enforce-eager asks for it": config.model_config.enforce_eager,
        "torch.compile is on": config.compilation_config.mode,
        "it generates no tokens": config.model_config.runner_type != "generate",
        "it is split among workers": config.parallel_config.world_size > 1,
        "LoRA in PyTorch looks its adapters up in each step": (
            config.lora_config and library.why_unavailable()
        ),
        "its weights change between steps": config.weight_transfer_config,
        "a KV connector is called in each layer": config.kv_transfer_config,
        "a layer keeps state that a recording would miss": not all(
            map(_can_be_recorded, layers)
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
