"""Measures a loaded model's peaks in its workers, for `vllm-platform doctor`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from vllm.tokenizers import cached_tokenizer_from_config

from platform_plugins.guards.headroom.obstacles import why_unrecognised
from platform_plugins.guards.shared.advice import name_of
from platform_plugins.guards.shared.held_model import HeldModel

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

_MAX_TOKENS = 2048


def survey_peaks(worker: Worker, *texts: str) -> str:
    """As JSON."""
    return json.dumps(_survey(worker, texts))


def _survey(worker: Worker, texts: Sequence[str]) -> dict[str, Any]:
    config, guards = worker.vllm_config, worker.guards
    model, notes = config.model_config, []
    found = {"dtype": name_of(model.dtype), "limit": torch.finfo(model.dtype).max}
    guard = guards.parts.get("headroom")
    why = why_unrecognised(config) if guard else guards.off["headroom"]
    if why:
        notes.append(f"Headroom measured no peaks: {why}.")
        return found | {"peaks": [], "factors": {}, "notes": notes}
    most = min(
        _MAX_TOKENS, model.max_model_len, config.scheduler_config.max_num_batched_tokens
    )
    inputs = [cached_tokenizer_from_config(model).encode(text) for text in texts]
    if max(map(len, inputs)) > most:
        notes.append(f"The peaks are those of a text's first {most:,} tokens.")
    inputs.insert(0, HeldModel.of(worker.model_runner).calibration_tokens)
    rescaled = guard.rescaled or guard.new_rescaled_model()
    peaks = [peak for tokens in inputs for peak in rescaled.run(tokens[:most]).peaks]
    if guard.obstacle:
        notes.append(f"Headroom leaves the model as it is: {guard.obstacle}.")
    if rescaled.plan != guard.planned:
        notes.append("Calibration missed an overflow, which recovery then cured.")
    return found | {
        "peaks": [(peak.layer, peak.place, peak.value) for peak in peaks],
        "factors": {site: 2**shift for site, shift in rescaled.plan.items()},
        "notes": notes,
    }
