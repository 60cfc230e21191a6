"""Two calls to the workers, between which a request runs, compare each layer with the
reference. The audit makes them at start-up, and the doctor over HTTP."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from platform_plugins.checks.layers import DECODED, LayerReport
from platform_plugins.guards.audit.examination import longest_request
from platform_plugins.guards.audit.recorder import AFTER_LAYERS, Recorder
from platform_plugins.guards.shared.held_model import HeldModel, encoded, language_model
from platform_plugins.guards.shared.ranks import gather
from platform_plugins.guards.shared.widener import Widener
from platform_plugins.kernel_choice import choice_of
from platform_plugins.reference.compare import compare
from platform_plugins.reference.served import Call, Served

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

_MOST_TOKENS, _LOGIT_ROWS = 512, 16
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


def record_layers(worker: Worker, text: str) -> str:
    """Returns the tokens, as JSON, of the request that it will record."""
    config, runner = worker.vllm_config, worker.model_runner
    prompt = (
        encoded(config.model_config, text) or HeldModel.of(runner).calibration_tokens
    )
    prompt = prompt[: min(_MOST_TOKENS, longest_request(config) - DECODED)]
    worker.layer_recorder = Recorder(runner, prompt, worker.guards.find(Widener))
    return json.dumps(prompt)


@torch.inference_mode(False)
def compare_layers(worker: Worker, seconds: str = "") -> str:
    """Each worker returns the same `LayerReport`."""
    recorder = vars(worker).pop("layer_recorder")
    recorder.stop()
    try:
        return _compare(worker, recorder, float(seconds) if seconds else None).to_json()
    finally:
        recorder.delete_files()


def _compare(worker: Worker, recorder: Recorder, seconds: float | None) -> LayerReport:
    if failures := [why for stage in gather(recorder.failure) for why in stage if why]:
        return LayerReport(limitation=failures[0])
    served, report = _served(worker, recorder), None
    if get_pp_group().is_first_rank and get_tp_group().is_first_rank:
        widener = worker.guards.find(Widener)
        headroom = 2.0 ** max(widener.plan.values(), default=0) if widener else 1
        report = compare(worker.vllm_config, served, headroom, seconds)
    for _ in served.layers:  # all ranks hand over each layer together
        pass
    return gather(report)[0][0] or LayerReport()


def _served(worker: Worker, recorder: Recorder) -> Served:
    model = HeldModel.of(worker.model_runner)
    language = language_model(model.module)
    ending: Any = None
    if model.is_last_stage:
        hidden_states, logits = recorder.hidden_states, None
        if worker.model_config.runner_type == "generate":
            rows = hidden_states[-_LOGIT_ROWS:].to(worker.model_runner.device)
            with torch.inference_mode():
                logits = model.module.compute_logits(rows)
        head = _kernel_of(language, ParallelLMHead, VocabParallelEmbedding)
        ending = hidden_states.float(), logits if logits is None else logits.cpu(), head
    stages = [ranks[0] for ranks in gather((recorder.layers, ending))]
    numbers = sorted(set().union(*(layers for layers, _ in stages)) - {AFTER_LAYERS})
    hidden_states, logits, head = stages[-1][1]
    return Served(
        recorder.tokens,
        len(numbers),
        _layers(recorder, [*numbers, AFTER_LAYERS]),
        hidden_states,
        logits,
        _FUSED | dict(getattr(language, "packed_modules_mapping", {})),
        _kernel_of(language, VocabParallelEmbedding),
        head,
    )


def _layers(recorder: Recorder, numbers: list[int]) -> Iterator[list[Call]]:
    for number in numbers:
        stages = gather(recorder.calls_of(number))
        ranks = next((ranks for ranks in reversed(stages) if ranks[0]), [])
        yield [Call(turn) for turn in zip(*ranks, strict=False)]


def _kernel_of(model: Any, *kinds: type) -> str | None:
    found = (m for kind in kinds for m in model.modules() if isinstance(m, kind))
    return next((choice_of(module).kernel for module in found), None)
