"""What each NVIDIA chip can do, by compute capability."""

from platform_plugins.hardware import Chip

# FlashInfer's split-KV partials have the output's type.
_NARROW = ("Exllama", "AutoAWQLinearMethod", "FLASHINFER$")
# Humming is safe only without stream-K, which Marlin does in fp32.
_ORDER = ("marlin", "humming", "tritonw4a16", "exllama")

CHIPS = {
    75: Chip(
        "sm_75",
        "T4, RTX 20",
        False,
        (*_NARROW, "(Batched)?Marlin(?!NvFp4)"),
        # Triton uses no tensor cores here.
        ("humming", "tritonw4a16|^triton$", "marlin", "exllama"),
    ),
    80: Chip("sm_80", "A100, A30", True, _NARROW, _ORDER),
    86: Chip("sm_86", "A10, RTX 30", True, _NARROW, _ORDER),
    89: Chip("sm_89", "L4, L40, RTX 40", True, _NARROW, _ORDER),
    90: Chip("sm_90", "H100, H200", True, _NARROW, _ORDER),
    100: Chip("sm_100+", "B200, RTX 50", True, _NARROW, _ORDER),
}


def find_chip(capability: int) -> Chip:
    """A chip that is not listed is treated as the closest older one."""
    if older := [listed for listed in CHIPS if listed <= capability]:
        return CHIPS[max(older)]
    return Chip(f"sm_{capability}", "older than Turing", False, _NARROW)
