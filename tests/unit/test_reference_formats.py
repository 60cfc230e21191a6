"""The reference reads what each format's own tools have packed."""

import pytest
import torch

from platform_plugins.reference.formats import dequantize
from tests.support.quantize import Scheme
from tests.support.small_floats import Floats

SCHEMES = [
    Scheme("awq"),
    *(Scheme("gptq", bits) for bits in (2, 4, 8)),
    Scheme("gptq", symmetric=True),
    Scheme("gptq", v2=True),
    Scheme("gptq", act_order=True),
    Scheme("gptq", group_size=-1),
    *(Scheme("compressed-tensors", bits) for bits in (4, 8)),
    Scheme("compressed-tensors", symmetric=True, group_size=-1),
    Scheme("compressed-tensors", symmetric=True, act_order=True),
    *map(Floats, ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8")),
    *map(Floats, ("MXFP4A16", "MXFP8", "NVFP4", "NVFP4A16")),
    *(Floats(preset, "fp8") for preset in ("FP8", "FP8_BLOCK")),
    *(Floats(preset, "modelopt") for preset in ("FP8", "NVFP4")),
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_it_finds_the_weight_that_was_packed(scheme):
    torch.manual_seed(0)
    tensors, weight = scheme.quantize(torch.randn(192, 256))
    found = dequantize(tensors, scheme.config())
    torch.testing.assert_close(found, weight.float(), rtol=1e-5, atol=1e-6)
