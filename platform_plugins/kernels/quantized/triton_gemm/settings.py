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


_SCALAR = (Tiling(4, 32, 32, 4, 1), Tiling(32, 32, 32, 4, 1))
_AMPERE = (Tiling(16, 64, 128, 4, 4), Tiling(64, 128, 64, 4, 3))
TABLE = {"sm_80": _AMPERE, "sm_90": _AMPERE}
# These can start a kernel while the one before it drains.
OVERLAPS_LAUNCHES: frozenset[str] = frozenset()


def tiling_for(family: str, num_tokens: int, is_fp32: bool) -> Tiling:
    # Matrix units would round float32 inputs, so those take scalar instructions.
    tilings = _SCALAR if is_fp32 else TABLE.get(family, _SCALAR)
    return next((t for t in tilings if num_tokens <= t.tokens), tilings[-1])
