"""Tiles for our Triton kernels on AMD's chips, chosen only to compile unspilled."""

from platform_plugins.kernels.chips import LaunchSettings
from platform_plugins.kernels.quantized.triton_gemm import settings as gemm
from platform_plugins.kernels.triton_attention import settings as attention

_RDNA_ATTENTION = attention.by_head_size(
    (attention.Tiling(16, 32, 4, 1), attention.Tiling(64, 32, 4, 1)),
    (attention.Tiling(16, 32, 4, 1), attention.Tiling(64, 16, 4, 1)),
    (attention.Tiling(16, 16, 4, 1, 64), attention.Tiling(32, 16, 8, 1, 64)),
    (attention.Tiling(16, 16, 8, 1, 64), attention.Tiling(16, 16, 8, 1, 64)),
)
_INSTINCT_ATTENTION = attention.by_head_size(
    (attention.Tiling(16, 64, 4, 1), attention.Tiling(128, 64, 4, 1)),
    (attention.Tiling(16, 64, 4, 1), attention.Tiling(128, 32, 4, 1)),
    (attention.Tiling(16, 32, 4, 1), attention.Tiling(64, 32, 4, 1)),
    (attention.Tiling(16, 16, 4, 1, 64), attention.Tiling(32, 16, 4, 1, 64)),
)

_RDNA_GEMM = (
    gemm.Tiling(16, 64, 64, 4, 2, programs_per_core=4),
    gemm.Tiling(64, 64, 64, 4, 1),
)
_INSTINCT_GEMM = (gemm.Tiling(16, 64, 128, 4, 2), gemm.Tiling(64, 128, 64, 4, 2))

BY_FAMILY = {
    "gfx1030": LaunchSettings(attention.SCALAR, gemm.SCALAR),
    "gfx1100": LaunchSettings(_RDNA_ATTENTION, _RDNA_GEMM),
    "gfx1151": LaunchSettings(_RDNA_ATTENTION, _RDNA_GEMM),
    "gfx1200": LaunchSettings(_RDNA_ATTENTION, _RDNA_GEMM),
    "gfx1201": LaunchSettings(_RDNA_ATTENTION, _RDNA_GEMM),
    "instinct": LaunchSettings(_INSTINCT_ATTENTION, _INSTINCT_GEMM),
}
