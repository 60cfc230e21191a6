"""The table of quantized-matmul cases."""

from dataclasses import dataclass
from typing import Literal

import torch

from platform_plugins.kernels.quantized.dequantize import ENCODINGS

Values = Literal["normal", "large", "cancelling", "large cancelling", "3200", "nan"]

_HALF = (torch.float16,)
_HALVES = (torch.float16, torch.bfloat16)
_EVERY_DTYPE = (*_HALVES, torch.float32)


@dataclass(frozen=True)
class Case:
    name: str
    encoding: str = "int4"
    num_tokens: int = 3
    out_features: int = 80
    in_features: int = 512
    group_size: int | None = 128
    """For int4, int8 and fp8; None is one group to a row."""
    symmetric: bool = False
    scale_dtype: torch.dtype = torch.float16
    num_experts: int | None = None
    lookup: bool = False
    bias: bool = False
    out_dtype: torch.dtype | None = None
    values: Values = "normal"
    """Cancelling: the running sum grows far past the result, then comes back."""
    dtypes: tuple[torch.dtype, ...] = _HALVES


_OTHERS = [name for name in ENCODINGS if name not in ("int4", "int8")]
_COMMON = ("Q4_0", "Q8_0", "Q4_K", "Q6_K")
_FLOATS = ("fp8", "nvfp4", "MXFP4")
_RARE = "TQ2_0"

CASES = (
    Case("a single token", num_tokens=1, dtypes=_EVERY_DTYPE),
    Case("no tokens", num_tokens=0),
    Case("decode of 16", num_tokens=16, bias=True),
    Case("batch of 29", num_tokens=29),
    Case("batch of 50", num_tokens=50),
    Case("batch of 100", num_tokens=100, dtypes=_HALF),
    Case("prefill", num_tokens=150, bias=True, dtypes=_EVERY_DTYPE),
    Case("ragged decode", "int4", 5, 37, 576, 64, bias=True),
    Case("ragged prefill", "int4", 67, 131, 576, 64),
    Case("symmetric", symmetric=True),
    Case("groups of 32", group_size=32),
    Case("groups of 96", in_features=576, group_size=96, dtypes=_HALF),
    Case("groups of 8", group_size=8, dtypes=_HALF),
    Case("per channel", in_features=584, group_size=None),
    Case("bfloat16 scales", scale_dtype=torch.bfloat16),
    Case("float32 scales", scale_dtype=torch.float32, dtypes=_HALF),
    Case("int8", "int8", dtypes=_EVERY_DTYPE),
    Case("int8 per channel", "int8", 40, 48, 584, None, symmetric=True),
    Case("long reduction", out_features=32, in_features=14336),
    Case("cancelling decode", in_features=4096, values="cancelling"),
    Case("cancelling prefill", "int4", 70, 32, 2048, values="cancelling"),
    Case("cancelling Q4_K", "Q4_K", in_features=2048, values="cancelling"),
    Case("80000 - 76800", num_tokens=1, values="3200"),
    Case("inputs near 65504", values="large cancelling"),
    Case("inputs near 65504, Q4_0", "Q4_0", values="large cancelling"),
    Case("float32 output past 65504", values="large", out_dtype=torch.float32),
    Case("NaN in a token", values="nan"),
    Case("NaN in a prefill", "int4", 67, 131, 576, 64, values="nan"),
    Case("experts, decode", num_tokens=4, num_experts=6, dtypes=_EVERY_DTYPE),
    Case("experts, prefill", "int4", 150, 37, 576, 64, num_experts=3),
    Case("experts, NaN", num_tokens=9, num_experts=6, values="nan"),
    Case("experts, F16", "F16", 9, num_experts=6, dtypes=_HALF),
    Case("experts, Q4_K", "Q4_K", 9, num_experts=6),
    Case(f"experts, {_RARE}, decode", _RARE, 4, num_experts=6, dtypes=_HALF),
    Case(f"experts, {_RARE}, batch", _RARE, 20, num_experts=6, dtypes=_HALF),
    Case("lookup", "int4", 5, 37, 1152, 64, lookup=True, dtypes=_EVERY_DTYPE),
    Case("lookup of nothing", num_tokens=0, lookup=True, dtypes=_HALF),
    *(Case(f"lookup, {name}", name, lookup=True) for name in ("F16", "Q6_K", _RARE)),
    *(Case(name, name, in_features=768, bias=True) for name in _OTHERS),
    *(Case(f"{name} prefill", name, 150, dtypes=_HALF) for name in _COMMON),
    *(Case(f"{name} ragged prefill", name, 67, 131, 576, 64) for name in _FLOATS),
    *(
        Case(f"experts, {name}", name, 9, num_experts=6, dtypes=_HALF)
        for name in _FLOATS
    ),
    *(Case(f"lookup, {name}", name, lookup=True, dtypes=_HALF) for name in _FLOATS),
    Case("fp8 per channel", "fp8", 20, group_size=None, scale_dtype=torch.float32),
    Case("Q5_0 ragged", "Q5_0", 5, 37, 576),
    Case("Q5_K in float32", "Q5_K", dtypes=(torch.float32,)),
)

# Sizes that fill a card, where a race would show, and take too long without one.
CARD_CASES = (
    Case("8B decode", "int4", 16, 4096, 4096),
    Case("8B decode, Q4_K", "Q4_K", 1, 14336, 4096, dtypes=_HALF),
    Case("8B prefill", "int4", 1000, 4096, 4096),
    Case("8B batch, Q4_0", "Q4_0", 64, 14336, 4096, dtypes=_HALF),
    Case("8B prefill, Q8_0", "Q8_0", 1000, 4096, 4096, dtypes=_HALF),
    Case("64 experts", "int4", 2100, 256, 1024, num_experts=64, dtypes=_HALF),
)
