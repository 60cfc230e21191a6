"""Launch settings of the quantized matmuls. Each vendor's package has its chips'."""

from dataclasses import dataclass

from platform_plugins.kernels.chips import launch_settings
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


SCALAR = (
    Tiling(1, 32, 32, 4, 1, slices=4, programs_per_core=8),
    Tiling(4, 32, 32, 4, 1, slices=4, programs_per_core=4),
    Tiling(16, 32, 16, 8, 1, slices=8),
)


def compiler_options(family: str) -> dict[str, str]:
    known = launch_settings().get(family)
    older = known and known.gemm_instructions
    return {"arch": older} if older else {}


def tiling_for(family: str, num_tokens: int, is_fp32: bool) -> Tiling:
    # Matrix units would round float32 inputs, so those take scalar instructions.
    known = launch_settings().get(family)
    tilings = SCALAR if is_fp32 or known is None else known.gemm
    tiling = next((t for t in tilings if num_tokens <= t.tokens), tilings[-1])
    return tiling if is_fp32 else tuned(family, f"gemm/{tiling.tokens}", tiling)
