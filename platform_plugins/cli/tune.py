"""`selftest --tune`."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch

from platform_plugins.kernels import tuned
from platform_plugins.kernels.chips import chip_of, launch_settings
from platform_plugins.kernels.tuning.search import search
from platform_plugins.kernels.tuning.slots import Sizes, slots


def tune(device: torch.device, only: str, sizes: Sizes) -> dict[str, Any]:
    """Saves each slot as it finishes, so that an interrupted run loses little."""
    family = chip_of(device).family
    if family not in launch_settings():
        raise SystemExit(f"--tune has no table of settings to start from for {family}.")
    chosen = [slot for slot in slots(device, sizes) if only.lower() in slot.name]
    if not chosen:
        raise SystemExit(f"No launch setting matches --only {only!r}.")
    outcomes = {}
    for number, slot in enumerate(chosen, 1):
        print(f"[{number:>2}/{len(chosen)}] {slot.name:<23}", end="", flush=True)
        outcome = search(family, slot)
        tuned.save(family, slot.name, outcome.changes)
        print(
            f"{outcome.microseconds_before:.1f} to {outcome.microseconds_after:.1f} "
            f"us: {outcome.changes or 'the default stays'}",
            *outcome.passed_over,
            sep="\n        passed over: ",
        )
        outcomes[slot.name] = asdict(outcome)
    print(f"Saved in {tuned.path()}. Delete it to go back to the defaults.")
    return outcomes


def undo(family: str, slot_names: Iterable[str]) -> None:
    for name in slot_names:
        tuned.save(family, name, {})
    print("A check failed, so what was just tuned is back at its defaults.")
