"""What each NVIDIA chip can do, by compute capability."""

from functools import partial

from platform_plugins.api import Chip

# FlashInfer's split-KV partials have the output's type.
# So do the slices of Humming's stream-K, which Marlin adds up in fp32.
_NARROW = ("Exllama", "AutoAWQLinearMethod", "FLASHINFER$", "(Batched)?Humming")
_ORDER = ("marlin", "humming", "tritonw4a16", "exllama")
_chip = partial(Chip, narrow_kernels=_NARROW, gemm_order=_ORDER)

CHIPS = (
    Chip(
        "sm_75",
        architectures="sm_75",
        cards="T4, RTX 20",
        bfloat16=False,
        narrow_kernels=(*_NARROW, "(Batched)?Marlin(?!NvFp4)"),
        # Triton uses no tensor cores here.
        gemm_order=("humming", "tritonw4a16|^triton$", "marlin(?!nvfp4)", "exllama"),
        stock_head_size=256,
    ),
    _chip("sm_80", architectures="sm_80", cards="A100, A30"),
    _chip("sm_86", architectures="sm_8[67]", cards="A10, RTX 30"),
    _chip("sm_89", architectures="sm_89", cards="L4, L40, RTX 40"),
    _chip("sm_90", architectures="sm_90", cards="H100, H200"),
    _chip("sm_100", architectures="sm_1[01].", cards="B200"),
    _chip("sm_120", architectures="sm_12.", cards="RTX 50"),
    _chip("", architectures="sm_[0-7].?", bfloat16=False, gemm_order=()),
    _chip("", architectures="sm_.*"),
)
