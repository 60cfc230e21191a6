"""Which chip a device is, for the kernels' tables of launch settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import torch

from platform_plugins.hardware import Chip, find_chip

UNKNOWN = Chip("unknown")
_simulated: Chip | None = None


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
    return replace(find_chip(name), num_cores=card.multi_processor_count)
