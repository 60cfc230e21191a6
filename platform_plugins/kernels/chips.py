"""Which chip a device is, for the kernels' tables of launch settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch

_INSTINCT = ("gfx90a", "gfx942", "gfx950")
# Chips with the registers, shared memory and matrix units of one in the tables.
_RELATIVES = {
    "sm_87": "sm_86",
    "sm_10": "sm_100",
    "sm_11": "sm_100",
    "sm_12": "sm_120",
    "gfx103": "gfx1030",
    "gfx110": "gfx1100",
    "gfx115": "gfx1151",
} | dict.fromkeys(_INSTINCT, "instinct")


@dataclass(frozen=True)
class Chip:
    family: str
    """A key of the tables: "sm_90", "gfx1100", "instinct". They may lack it."""
    num_cores: int
    """Streaming multiprocessors, or compute units."""


UNKNOWN = Chip("unknown", 8)
_simulated: Chip | None = None


def family_of(architecture: str) -> str:
    """The family of "sm_103", or of "gfx942:sramecc+:xnack-"."""
    name = architecture.partition(":")[0]
    return _RELATIVES.get(name) or _RELATIVES.get(name[:-1], name)


def chip_of(device: torch.device) -> Chip:
    if _simulated is not None:
        return _simulated
    if device.type != "cuda":  # Triton's interpreter
        return UNKNOWN
    return _ask(torch.cuda.current_device() if device.index is None else device.index)


@contextmanager
def assume_chip(chip: Chip) -> Iterator[None]:
    """Makes every device count as `chip`, to try its settings without owning one."""
    global _simulated
    previous, _simulated = _simulated, chip
    try:
        yield
    finally:
        _simulated = previous


@cache
def _ask(index: int) -> Chip:
    card = torch.cuda.get_device_properties(index)
    name = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    return Chip(family_of(name), card.multi_processor_count)
