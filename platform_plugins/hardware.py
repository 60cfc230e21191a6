"""What a hardware package declares, and how the declarations are found.

A declaration names its classes as strings, so reading it imports neither torch nor
vLLM: every vLLM process reads all of them, whatever the machine.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from platform_plugins.log import get_logger

logger = get_logger(__name__)

ENTRY_POINT_GROUP = "platform_plugins.hardware"


class Presence(Enum):
    ABSENT = "absent"
    USABLE = "usable"
    UNUSABLE = "unusable"


@dataclass(frozen=True)
class Detection:
    presence: Presence
    reason: str
    """What was found. For an unusable device, also the cure."""


@dataclass(frozen=True)
class Software:
    """A vendor's packages, as read from their files."""

    versions: dict[str, str | None]
    """By name. None is not installed."""
    torch_problem: str | None = None
    """Why they would make `import torch` fail, and the cure."""


@dataclass(frozen=True)
class Kernel:
    name: str
    """What users type to ask for it."""
    class_path: str

    def load(self) -> Any:
        return resolve_name(self.class_path)


@dataclass(frozen=True)
class Chip:
    """Chips with the same registers, shared memory and matrix units."""

    family: str
    """The key of the kernels' launch settings. Empty takes the architecture's name."""
    num_cores: int = 8
    """Streaming multiprocessors, or compute units. The device itself says how many."""
    architectures: str = ""
    """A pattern for their names."""
    cards: str = "not in our table"
    bfloat16: bool = True
    """Whether they have instructions for bfloat16."""
    narrow_kernels: tuple[str, ...] = ()
    """Patterns for vLLM's matmuls and attention that keep 16-bit sums on them."""
    gemm_order: tuple[str, ...] = ()
    """Patterns for some of vLLM's quantized kernels, the fastest safe one first."""
    stock_head_size: int | None = None
    """The largest for which vLLM's Triton attention fits their shared memory."""

    def is_narrow(self, kernel: str) -> bool:
        return any(re.match(pattern, kernel) for pattern in self.narrow_kernels)


@dataclass(frozen=True)
class Hardware:
    name: str
    detect: Callable[[], Detection]
    platform: str
    """Path of a vLLM platform class that has `PluginPlatform` among its bases."""
    attention_backends: tuple[Kernel, ...] = ()
    """In order of preference."""
    quantized_gemms: tuple[Kernel, ...] = ()
    """Subclasses of `QuantizedGemm`, in order of preference."""
    dense_gemms: tuple[Kernel, ...] = ()
    """In order of preference. Empty leaves unquantized layers to vLLM."""
    fp32_reductions: tuple[str, ...] = ()
    """Those of `options.REDUCTIONS` that its platform can switch on."""
    last_resort: bool = False
    """Chosen only when nothing else, vLLM included, claims the machine."""
    selftest: str | None = None
    """A module with `open_device()` and `checks(device)`, for a device that is not one
    of `torch.cuda`'s. A last resort has only the checks, which join the core's."""
    software: Callable[[], Software] | None = None
    """For `info`. If it is given, neither it nor `detect` may import torch or vLLM."""
    chips: tuple[Chip, ...] = ()
    launch_settings: str | None = None
    """The path of a dict that gives its chips' families their `LaunchSettings`."""
    device_type: str | None = None
    """torch's name. Our quantized matmuls also serve another platform that has it."""
    hosts: Mapping[str, str] = field(default_factory=dict)
    """For such a platform's package, the path of a `Host` that knows its ways."""


@dataclass(frozen=True)
class ExtraKernels:
    """Kernels for hardware that another package declares, preferred to its own."""

    hardware: str
    attention_backends: tuple[Kernel, ...] = ()
    quantized_gemms: tuple[Kernel, ...] = ()


@cache
def discover() -> dict[str, Hardware]:
    """All installed hardware by name, each with the kernels that others add to it."""
    declarations = _load_declarations()
    found = {item.name: item for item in declarations if isinstance(item, Hardware)}
    for extra in declarations:
        if not isinstance(extra, ExtraKernels):
            continue
        if (base := found.get(extra.hardware)) is None:
            logger.warning("Ignoring kernels for unknown hardware %r.", extra.hardware)
            continue
        found[base.name] = replace(
            base,
            attention_backends=extra.attention_backends + base.attention_backends,
            quantized_gemms=extra.quantized_gemms + base.quantized_gemms,
        )
    return found


def find_chip(architecture: str) -> Chip:
    """The first declared one that fits torch's name for it, less any features."""
    name = architecture.partition(":")[0]
    chips = (chip for hardware in discover().values() for chip in hardware.chips)
    chip = next((c for c in chips if re.fullmatch(c.architectures, name)), Chip(""))
    return replace(chip, family=chip.family or name)


def _load_declarations() -> list[Hardware | ExtraKernels]:
    declarations = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.name):
        try:
            declaration = entry.load()
            if not isinstance(declaration, Hardware | ExtraKernels):
                raise TypeError(f"{entry.value} is not a Hardware or ExtraKernels")
        except Exception:
            # One broken package must not take the guards away from other hardware.
            logger.exception("Ignoring the broken hardware entry %r.", entry.name)
        else:
            declarations.append(declaration)
    return declarations
