"""Launch settings of the quantized matmuls, for each chip."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    tokens: int
    rows: int
    """Rows of the weight in a tile."""
    columns: int
    """Columns of the weight in a step of one slice."""
    num_warps: int
    num_stages: int
    slices: int = 1
    """Warps share out this many runs of columns, and add their sums at the end."""
    run: int = 2
    """Neighbouring columns that the matrix instruction takes from one thread."""
    programs_per_core: int = 2
    """Columns are split until about this many programs run on each core."""


# Each list is by tokens; the first tile that holds the batch is taken, or the last.
_SCALAR = (
    Tiling(1, 32, 32, 4, 1, slices=4, programs_per_core=8),
    Tiling(4, 32, 32, 4, 1, slices=4, programs_per_core=4),
    Tiling(16, 32, 16, 8, 1, slices=8),
)
_AMPERE = (
    Tiling(16, 32, 64, 4, 3, slices=4, run=4),
    Tiling(32, 128, 128, 4, 3, run=4),
    Tiling(64, 128, 64, 4, 3, run=4),
)
_HOPPER = (
    Tiling(16, 64, 128, 4, 4),
    Tiling(64, 64, 128, 4, 4),
    Tiling(128, 128, 64, 8, 4),
)
_RDNA = (
    Tiling(16, 64, 64, 4, 2, programs_per_core=4),
    Tiling(64, 64, 64, 4, 1),
)
_INSTINCT = (Tiling(16, 64, 128, 4, 2), Tiling(64, 128, 64, 4, 2))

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
# These can start a kernel while the one before it drains.
OVERLAPS_LAUNCHES: frozenset[str] = frozenset()


def tiling_for(family: str, num_tokens: int, is_fp32: bool) -> Tiling:
    # Matrix units would round float32 inputs, so those take scalar instructions.
    tilings = _SCALAR if is_fp32 else TABLE.get(family, _SCALAR)
    return next((t for t in tilings if num_tokens <= t.tokens), tilings[-1])
