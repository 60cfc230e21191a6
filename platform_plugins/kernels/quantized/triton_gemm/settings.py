"""Launch settings of the quantized matmuls, for each chip.

Hopper's were picked from measurements, and the others to compile without spills.
"""

from dataclasses import dataclass

from platform_plugins.kernels.tuned import tuned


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
    mma_sync: bool = False
    """Whether Triton picks that instruction, which wants columns in another order."""
    scale_late: bool = False
    """Whether to scale sums instead of weights, where a slice lies in one group."""
    programs_per_core: int = 2
    """Columns are split until about this many programs run on each core..."""
    split_columns: int = 512
    """...but into no fewer than this each, unless cores would be idle."""


# In order of tokens. A batch gets the first tile that holds it, or else the last.
_SCALAR = (
    Tiling(1, 32, 32, 4, 1, slices=4, programs_per_core=8),
    Tiling(4, 32, 32, 4, 1, slices=4, programs_per_core=4),
    Tiling(16, 32, 16, 8, 1, slices=8),
)
_FEW_TOKENS = Tiling(
    8, 32, 128, 2, 3, slices=2, mma_sync=True, scale_late=True, programs_per_core=4
)
_AMPERE = (
    _FEW_TOKENS,
    Tiling(16, 64, 128, 4, 3, mma_sync=True, programs_per_core=4),
    Tiling(32, 128, 64, 4, 3, mma_sync=True),
    Tiling(64, 128, 64, 8, 3, mma_sync=True),
)
_HOPPER = (
    _FEW_TOKENS,
    Tiling(16, 64, 128, 4, 4, scale_late=True, programs_per_core=4, split_columns=1024),
    Tiling(32, 64, 128, 4, 4, programs_per_core=4),
    Tiling(64, 128, 128, 8, 4),
    Tiling(128, 128, 64, 8, 4),
    Tiling(256, 128, 128, 8, 3, programs_per_core=1),
)
_BLACKWELL = (_FEW_TOKENS, Tiling(32, 128, 64, 4, 3), Tiling(128, 128, 64, 8, 3))
_RDNA = (Tiling(16, 64, 64, 4, 2, programs_per_core=4), Tiling(64, 64, 64, 4, 1))
_INSTINCT = (Tiling(16, 64, 128, 4, 2), Tiling(64, 128, 64, 4, 2))

TABLE = {
    "sm_75": _SCALAR,
    "sm_80": _AMPERE,
    "sm_86": _AMPERE,
    "sm_89": _AMPERE,
    "sm_90": _HOPPER,
    "sm_100": _BLACKWELL,
    "sm_120": _AMPERE,
    "gfx1030": _SCALAR,
    "gfx1100": _RDNA,
    "gfx1151": _RDNA,
    "gfx1200": _RDNA,
    "gfx1201": _RDNA,
    "instinct": _INSTINCT,
}


def tiling_for(family: str, num_tokens: int, is_fp32: bool) -> Tiling:
    # Matrix units would round float32 inputs, so those take scalar instructions.
    tilings = _SCALAR if is_fp32 else TABLE.get(family, _SCALAR)
    tiling = next((t for t in tilings if num_tokens <= t.tokens), tilings[-1])
    return tiling if is_fp32 else tuned(family, f"gemm/{tiling.tokens}", tiling)
