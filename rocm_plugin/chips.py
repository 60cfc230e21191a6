"""What each AMD chip can do, by its gfx name."""

from functools import partial

from platform_plugins.api import Chip

_GEMMS = ("Exllama", "AutoAWQLinearMethod")
# Its HIP kernel's split-KV partials have the query's type. gfx10 has only its Triton.
_NARROW = (*_GEMMS, "ROCM_ATTN$")
_chip = partial(Chip, narrow_kernels=_NARROW)
_gfx10 = partial(Chip, bfloat16=False, narrow_kernels=_GEMMS, stock_head_size=256)

CHIPS = (
    _gfx10("gfx1030", architectures="gfx103.", cards="Radeon 6000"),
    Chip(
        "gfx1100",
        architectures="gfx110.",
        cards="Radeon 7000",
        # These experts add into 16-bit buffers. The dense RDNA3 kernel does not.
        narrow_kernels=(*_NARROW, "Rdna3WNA16Experts"),
        gemm_order=("^triton$", "^rdna3$"),
    ),
    _chip("gfx1151", architectures="gfx115.", cards="Ryzen AI"),
    _chip("gfx1200", architectures="gfx1200", cards="Radeon 9060"),
    _chip("gfx1201", architectures="gfx1201", cards="Radeon 9070"),
    _chip("instinct", architectures="gfx9(0a|42|50)", cards="MI200, MI300, MI350"),
    _gfx10("", architectures="gfx10.*"),
    _chip("", architectures="gfx.*"),
)
