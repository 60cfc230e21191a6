"""What each AMD chip can do, by its gfx name."""

from platform_plugins.hardware import Chip

_NARROW = ("ExllamaLinearKernel",)

CHIPS = (
    Chip("gfx1030", "Radeon 6800, 6900", False, _NARROW),
    # Released sources of the RDNA3 kernel add up its split-K parts in 16 bits.
    Chip("gfx1100", "Radeon 7900", True, (*_NARROW, "RDNA3W4A16LinearKernel")),
    Chip("gfx1151", "Ryzen AI Max", True, _NARROW),
    Chip("gfx1200", "Radeon 9060", True, _NARROW),
    Chip("gfx1201", "Radeon 9070", True, _NARROW),
    Chip("gfx90a", "Instinct MI200", True, _NARROW),
    Chip("gfx942", "Instinct MI300", True, _NARROW),
    Chip("gfx950", "Instinct MI350", True, _NARROW),
)


def find_chip(architecture: str) -> Chip:
    """Takes a name such as "gfx942:sramecc+:xnack-"."""
    name = architecture.split(":")[0]
    unlisted = Chip(name, "not in our table", not name.startswith("gfx10"), _NARROW)
    return next((chip for chip in CHIPS if chip.name == name), unlisted)
