"""Measures a loaded model's peaks in its workers, for `vllm-platform doctor`."""

from dataclasses import dataclass, field
from typing import Any

from platform_plugins.guards.headroom.obstacles import why_unrecognised
from platform_plugins.guards.headroom.peaks import Peak
from platform_plugins.guards.headroom.structure import Plan
from platform_plugins.guards.held_model import HeldModel


@dataclass(frozen=True)
class Survey:
    peaks: list[Peak] = field(default_factory=list)
    plan: Plan = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def survey(worker: Any, inputs: list[list[int]]) -> Survey:
    config, guards = worker.vllm_config, worker.guards
    if why := (
        "headroom" not in guards.parts and guards.off["headroom"]
    ) or why_unrecognised(config):
        return Survey(notes=[f"Headroom measured no peaks: {why}."])
    guard = guards.parts["headroom"]
    keeper = guard.keeper or guard.new_keeper()
    fixed = HeldModel.of(worker.model_runner).calibration_tokens
    runs = [keeper.run(tokens) for tokens in (fixed, *inputs)]
    notes = []
    if guard.obstacle:
        notes.append(f"Headroom leaves the model as it is: {guard.obstacle}.")
    if keeper.plan != guard.planned:
        notes.append("Calibration missed an overflow, which recovery then cured.")
    return Survey([peak for run in runs for peak in run.peaks], keeper.plan, notes)
