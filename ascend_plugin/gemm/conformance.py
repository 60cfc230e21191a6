"""The core's matmul table, and cases for what the vendor's documents leave open."""

from functools import partial

import torch
import torch_npu

from ascend_plugin.gemm import AscendGemm
from ascend_plugin.gemm.repack import pack
from platform_plugins.kernels.conformance.gemm import make_check
from platform_plugins.kernels.conformance.gemm_cases import CARD_CASES, CASES, Case
from platform_plugins.kernels.conformance.runner import Check, Mismatch, Verified

NAME = "ascend"

_WIDE = 65_600
_FLOAT32 = torch.float32

CHIP_CASES = (
    Case("offset sign", "int8", group_size=None),
    Case("widest single launch", "int4", 2, 65_528, 64, 32),
    Case("head past 65535", "int4", 2, _WIDE + 3, 64, 32, bias=True),
    Case("head past 65535, Q8_0", "Q8_0", 2, _WIDE, 64),
    Case("head past 65535, float32", "Q4_0", 2, _WIDE, 160, out_dtype=_FLOAT32),
    Case("head of 152,000 rows", "int4", 2, 152_064, 64, 32),
    Case("head of 152,000 rows, Q6_K", "Q6_K", 2, 152_064, 256),
    Case("lookup past 65535", "Q4_0", 9, _WIDE, 64, lookup=True),
    Case("inputs past 65535", "int4", 2, 16, 65_536, bias=True),
    Case("inputs past 65535, int8", "int8", 2, 16, _WIDE, None),
    Case("one group, Q4_0", "Q4_0", in_features=32),
    Case("float32 output, int8", "int8", bias=True, out_dtype=_FLOAT32),
    Case("float32 output, F16", "F16", values="large", out_dtype=_FLOAT32),
    Case("lookup, int8", "int8", 5, 37, lookup=True),
    Case("experts, one row", num_tokens=1, num_experts=6),
    Case("experts, only one", num_experts=1),
    Case("experts, 1024", "int4", 40, 16, 64, 32, num_experts=1024),
    Case("experts, per channel", "int4", 9, group_size=None, num_experts=6),
    Case("experts, int8", "int8", 9, group_size=None, num_experts=6),
    Case("experts, Q4_0", "Q4_0", 9, num_experts=6),
    Case("experts, Q4_K", "Q4_K", 9, in_features=256, num_experts=6),
    Case("experts, Q6_K", "Q6_K", 9, in_features=256, num_experts=6),
    Case("experts, int8 in groups", "int8", 9, num_experts=6),
    Case("experts, BF16", "BF16", 40, 37, num_experts=6),
    Case(
        "experts, cancelling", "int4", 9, 32, 4096, num_experts=2, values="cancelling"
    ),
    Case("experts, F16 cancelling", "F16", 9, num_experts=2, values="cancelling"),
    Case("F16 cancelling", "F16", in_features=4096, values="cancelling"),
)


def checks(device: torch.device, *, full_size: bool = True) -> list[Check]:
    """`full_size` adds layers as large as an 8B model's."""
    cases = CASES + CHIP_CASES + (CARD_CASES if full_size else ())
    packing = partial(_verify_packing, device)
    return [
        Check(
            "quantized gemm", NAME, "int4 packing order", torch.int32, device, packing
        ),
        *(
            make_check(NAME, lambda: AscendGemm, case, dtype, device)
            for case in cases
            for dtype in case.dtypes
        ),
    ]


def _verify_packing(device: torch.device) -> Verified:
    random = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (32, 64), generator=random, dtype=torch.int32)
    theirs = torch_npu.npu_convert_weight_to_int4pack((codes - 8).to(device))
    launch = partial(pack, codes.byte(), 4)
    if not torch.equal(launch(), theirs.cpu()):
        raise Mismatch("our words differ from npu_convert_weight_to_int4pack's")
    return Verified(0.0, launch)
