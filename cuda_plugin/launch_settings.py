"""Tiles for our Triton kernels on NVIDIA's chips.

Hopper's attention up to heads of 256 was timed on an H100.
The others were only chosen to compile without spills.
"""

from platform_plugins.kernels.chips import LaunchSettings
from platform_plugins.kernels.quantized.triton_gemm import settings as gemm
from platform_plugins.kernels.triton_attention import settings as attention

_AMPERE_ATTENTION = attention.by_head_size(
    (attention.Tiling(16, 64, 4, 3), attention.Tiling(64, 64, 4, 3, peel=True)),
    (attention.Tiling(16, 64, 4, 3), attention.Tiling(128, 32, 8, 3, peel=True)),
    (attention.Tiling(16, 32, 4, 2), attention.Tiling(32, 32, 4, 2)),
    (attention.Tiling(16, 16, 8, 2), attention.Tiling(32, 16, 8, 2)),
)
_HOPPER_ATTENTION = attention.by_head_size(
    (attention.Tiling(16, 64, 4, 3), attention.Tiling(128, 64, 8, 3, peel=True)),
    (attention.Tiling(16, 64, 4, 2), attention.Tiling(128, 64, 8, 3, peel=True)),
    (attention.Tiling(16, 32, 4, 3), attention.Tiling(128, 32, 8, 3, peel=True)),
    (attention.Tiling(16, 16, 8, 2), attention.Tiling(32, 16, 8, 2)),
)

_FEW_TOKENS = gemm.Tiling(
    8, 32, 128, 2, 3, slices=2, mma_sync=True, scale_late=True, programs_per_core=4
)
_AMPERE_GEMM = (
    _FEW_TOKENS,
    gemm.Tiling(16, 64, 128, 4, 3, mma_sync=True, programs_per_core=4),
    gemm.Tiling(32, 128, 64, 4, 3, mma_sync=True),
    gemm.Tiling(64, 128, 64, 8, 3, mma_sync=True),
)
_HOPPER_GEMM = (*_AMPERE_GEMM, gemm.Tiling(128, 128, 64, 8, 3, mma_sync=True))
_BLACKWELL_GEMM = (
    _FEW_TOKENS,
    gemm.Tiling(32, 128, 64, 4, 3),
    gemm.Tiling(128, 128, 64, 8, 3),
)

BY_FAMILY = {
    "sm_75": LaunchSettings(attention.SCALAR, gemm.SCALAR),
    "sm_80": LaunchSettings(_AMPERE_ATTENTION, _AMPERE_GEMM),
    "sm_86": LaunchSettings(_AMPERE_ATTENTION, _AMPERE_GEMM),
    "sm_89": LaunchSettings(_AMPERE_ATTENTION, _AMPERE_GEMM, has_float8=True),
    # With its asynchronous dot product, a full-size layer came out wrong on an H100.
    "sm_90": LaunchSettings(
        _HOPPER_ATTENTION, _HOPPER_GEMM, has_float8=True, gemm_instructions="sm89"
    ),
    "sm_100": LaunchSettings(_AMPERE_ATTENTION, _BLACKWELL_GEMM, has_float8=True),
    "sm_120": LaunchSettings(_AMPERE_ATTENTION, _AMPERE_GEMM, has_float8=True),
}
