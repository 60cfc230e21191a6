"""Turns `--fp32-reduce` into the set of sums that run in fp32."""

from dataclasses import dataclass

from platform_plugins.hardware import Hardware
from platform_plugins.options import REDUCTIONS, OptionError, Options


@dataclass(frozen=True)
class Reductions:
    asked: frozenset[str]
    """Not honouring one of these is an error."""
    automatic: frozenset[str]
    """These give way to the user's other settings."""

    def __contains__(self, name: str) -> bool:
        return name in self.asked or name in self.automatic

    def __str__(self) -> str:
        names = [
            f"{name} ({'asked for' if name in self.asked else 'auto'})"
            for name in REDUCTIONS
            if name in self
        ]
        return ", ".join(names) or "nothing extra"


def resolve_reductions(
    options: Options, hardware: Hardware, known_holes: set[str]
) -> Reductions:
    words, declared = set(options.fp32_reduce), set(hardware.fp32_reductions)
    asked = words & set(REDUCTIONS)
    if options.attention_reduce_in_fp32:
        asked.add("attention")
    if missing := sorted(asked - declared):
        raise OptionError(
            f"--fp32-reduce {','.join(missing)} cannot be honoured on {hardware.name}, "
            f"which offers: {', '.join(hardware.fp32_reductions) or 'none'}."
        )
    return Reductions(
        asked=frozenset(declared if "all" in words else asked),
        automatic=frozenset(() if "none" in words else known_holes & declared),
    )
