"""What each AMD chip can do, by its gfx name."""

from platform_plugins.hardware import Chip

_GEMMS = ("Exllama", "AutoAWQLinearMethod")
# Its HIP kernel's split-KV partials have the query's type. gfx10 has only its Triton.
_NARROW = (*_GEMMS, "ROCM_ATTN$")

CHIPS = (
    Chip("gfx1030", "Radeon 6800, 6900", False, _GEMMS),
    # These experts add into 16-bit buffers. The dense RDNA3 kernel does not.
    Chip(
        "gfx1100",
        "Radeon 7900",
        True,
        (*_NARROW, "Rdna3WNA16Experts"),
        ("^triton$", "^rdna3$"),
    ),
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
    is_old = name.startswith("gfx10")
    unlisted = Chip(name, "not in our table", not is_old, _GEMMS if is_old else _NARROW)
    return next((chip for chip in CHIPS if chip.name == name), unlisted)
