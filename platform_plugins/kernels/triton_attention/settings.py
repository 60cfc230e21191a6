"""Launch settings of paged attention, for each chip.

Hopper's, up to heads of 256, were timed on an H100.
The others were only chosen to compile without spills.
"""

from dataclasses import dataclass
from typing import NamedTuple

from platform_plugins.kernels.tuned import tuned


@dataclass(frozen=True)
class Tiling:
    rows: int
    """Query rows in a tile."""
    keys: int
    """Keys in a step of the online softmax."""
    num_warps: int
    num_stages: int
    head_chunk: int = 0
    """Columns of q.k summed at a time where whole queries would not fit registers."""
    peel: bool = False
    """Whether keys before the diagonal get a loop of their own, without masks."""

    @property
    def programs_per_core(self) -> int:
        """Keys are split until about this many programs run on each core."""
        # A small tile waits on memory, which others can hide; a large one fills a core.
        return max(1, 64 // self.rows)


class Tilings(NamedTuple):
    decode: Tiling
    prefill: Tiling


def _by_head_size(*rows: tuple[Tiling, Tiling]) -> dict[int, Tilings]:
    sizes = (64, 128, 256, 512)
    return {size: Tilings(*row) for size, row in zip(sizes, rows, strict=True)}


_SCALAR = _by_head_size(
    (Tiling(16, 16, 4, 1, 16), Tiling(32, 16, 4, 1, 16)),
    (Tiling(16, 16, 4, 1, 16), Tiling(32, 16, 8, 1, 16)),
    (Tiling(16, 16, 8, 1, 16), Tiling(16, 16, 8, 1, 16)),
    (Tiling(16, 16, 16, 1, 16), Tiling(16, 16, 16, 1, 16)),
)
_AMPERE = _by_head_size(
    (Tiling(16, 64, 4, 3), Tiling(64, 64, 4, 3, peel=True)),
    (Tiling(16, 64, 4, 3), Tiling(128, 32, 8, 3, peel=True)),
    (Tiling(16, 32, 4, 2), Tiling(32, 32, 4, 2)),
    (Tiling(16, 16, 8, 2), Tiling(32, 16, 8, 2)),
)
_HOPPER = _by_head_size(
    (Tiling(16, 64, 4, 3), Tiling(128, 64, 8, 3, peel=True)),
    (Tiling(16, 64, 4, 2), Tiling(128, 64, 8, 3, peel=True)),
    (Tiling(16, 32, 4, 3), Tiling(128, 32, 8, 3, peel=True)),
    (Tiling(16, 16, 8, 2), Tiling(32, 16, 8, 2)),
)
_RDNA = _by_head_size(
    (Tiling(16, 32, 4, 1), Tiling(64, 32, 4, 1)),
    (Tiling(16, 32, 4, 1), Tiling(64, 16, 4, 1)),
    (Tiling(16, 16, 4, 1, 64), Tiling(32, 16, 8, 1, 64)),
    (Tiling(16, 16, 8, 1, 64), Tiling(16, 16, 8, 1, 64)),
)
_INSTINCT = _by_head_size(
    (Tiling(16, 64, 4, 1), Tiling(128, 64, 4, 1)),
    (Tiling(16, 64, 4, 1), Tiling(128, 32, 4, 1)),
    (Tiling(16, 32, 4, 1), Tiling(64, 32, 4, 1)),
    (Tiling(16, 16, 4, 1, 64), Tiling(32, 16, 4, 1, 64)),
)

TABLE = {
    "sm_75": _SCALAR,
    "sm_80": _AMPERE,
    "sm_86": _AMPERE,
    "sm_89": _AMPERE,
    "sm_90": _HOPPER,
    "sm_100": _AMPERE,
    "sm_120": _AMPERE,
    "gfx1030": _SCALAR,
    "gfx1100": _RDNA,
    "gfx1151": _RDNA,
    "gfx1200": _RDNA,
    "gfx1201": _RDNA,
    "instinct": _INSTINCT,
}
# Elsewhere the kernel decodes float8 from its bits.
NATIVE_FP8 = frozenset({"sm_89", "sm_90", "sm_100", "sm_120"})


def tilings_for(family: str, head_size: int, is_fp32: bool) -> Tilings:
    # Matrix units would round float32 inputs, so those take scalar instructions.
    table = _SCALAR if is_fp32 else TABLE.get(family, _SCALAR)
    size = min(size for size in table if size >= head_size)
    if is_fp32:
        return table[size]
    return Tilings(
        tuned(family, f"attention/{size}/decode", table[size].decode),
        tuned(family, f"attention/{size}/prefill", table[size].prefill),
    )
