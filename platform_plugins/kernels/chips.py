"""Which chip a device is, for the kernels' tables of launch settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import torch

from platform_plugins.hardware import Chip, discover, find_chip

if TYPE_CHECKING:
    from platform_plugins.kernels.quantized.triton_gemm.settings import Tiling
    from platform_plugins.kernels.triton_attention.settings import Tilings

UNKNOWN = Chip("unknown")
_simulated: Chip | None = None


@dataclass(frozen=True)
class LaunchSettings:
    """Of our Triton kernels, on one family of chips."""

    attention: dict[int, "Tilings"]
    """By the largest head size that they serve."""
    gemm: tuple["Tiling", ...]
    """In order of tokens. A batch gets the first tile that holds it, or the last."""
    has_float8: bool = False
    """Without its instructions, attention decodes float8 from its bits."""
    gemm_instructions: str | None = None
    """An older chip, as Triton names it, to whose instructions the matmuls keep."""


@cache
def launch_settings() -> dict[str, LaunchSettings]:
    """By family, from every hardware package."""
    by_family: dict[str, LaunchSettings] = {}
    for hardware in discover().values():
        if hardware.launch_settings:
            by_family |= resolve_name(hardware.launch_settings)
    return by_family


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
