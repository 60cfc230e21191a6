"""What each NVIDIA chip can do, by compute capability."""

from platform_plugins.hardware import Chip

# Exllama multiplies and adds in float16 everywhere. Marlin does only on Turing.
_NARROW = ("ExllamaLinearKernel",)

CHIPS = {
    75: Chip("sm_75", "T4, RTX 20", False, (*_NARROW, "MarlinLinearKernel")),
    80: Chip("sm_80", "A100, A30", True, _NARROW),
    86: Chip("sm_86", "A10, RTX 30", True, _NARROW),
    89: Chip("sm_89", "L4, L40, RTX 40", True, _NARROW),
    90: Chip("sm_90", "H100, H200", True, _NARROW),
    100: Chip("sm_100+", "B200, RTX 50", True, _NARROW),
}


def find_chip(capability: int) -> Chip:
    """A chip that is not listed is treated as the closest older one."""
    if older := [listed for listed in CHIPS if listed <= capability]:
        return CHIPS[max(older)]
    return Chip(f"sm_{capability}", "older than Turing", False, _NARROW)
