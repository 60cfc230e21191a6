"""Launch settings of paged attention. Each vendor's package has its chips' own."""

from dataclasses import dataclass
from typing import NamedTuple

from platform_plugins.kernels.chips import launch_settings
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


def by_head_size(*rows: tuple[Tiling, Tiling]) -> dict[int, Tilings]:
    sizes = (64, 128, 256, 512)
    return {size: Tilings(*row) for size, row in zip(sizes, rows, strict=True)}


SCALAR = by_head_size(
    (Tiling(16, 16, 4, 1, 16), Tiling(32, 16, 4, 1, 16)),
    (Tiling(16, 16, 4, 1, 16), Tiling(32, 16, 8, 1, 16)),
    (Tiling(16, 16, 8, 1, 16), Tiling(16, 16, 8, 1, 16)),
    (Tiling(16, 16, 16, 1, 16), Tiling(16, 16, 16, 1, 16)),
)


def has_float8(family: str) -> bool:
    known = launch_settings().get(family)
    return known is not None and known.has_float8


def tilings_for(family: str, head_size: int, is_fp32: bool) -> Tilings:
    # Matrix units would round float32 inputs, so those take scalar instructions.
    known = launch_settings().get(family)
    table = SCALAR if is_fp32 or known is None else known.attention
    size = min(size for size in table if size >= head_size)
    if is_fp32:
        return table[size]
    return Tilings(
        tuned(family, f"attention/{size}/decode", table[size].decode),
        tuned(family, f"attention/{size}/prefill", table[size].prefill),
    )
