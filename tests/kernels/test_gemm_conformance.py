"""The quantized-matmul table rejects the mistakes that it is there to find."""

import pytest
import torch

from platform_plugins.hardware import discover
from platform_plugins.kernels.conformance import check_gemm, check_layer, gemm
from platform_plugins.kernels.conformance.gemm_cases import CASES
from platform_plugins.kernels.conformance.runner import Status, run_check
from platform_plugins.kernels.quantized.dequantize import dequantize
from platform_plugins.kernels.quantized.portable import PortableGemm
from platform_plugins.kernels.quantized.samples import random_weight

CPU = torch.device("cpu")
BY_NAME = {case.name: case for case in CASES}


class NarrowSums(PortableGemm):
    """Exact within each 128 columns, with a 16-bit sum between them."""

    def __init__(self, weight, dtype):
        super().__init__(weight, dtype)
        self.matrix = dequantize(weight)

    def forward(self, x, bias=None, out_dtype=None):
        pieces = zip(x.float().split(128, 1), self.matrix.split(128, 1), strict=True)
        return sum((piece @ columns.T).to(x.dtype) for piece, columns in pieces)


class AllZeros(PortableGemm):
    def forward(self, *args):
        return super().forward(*args) * 0


class HidesNan(PortableGemm):
    def forward(self, *args):
        return super().forward(*args).nan_to_num()


class Wavers(PortableGemm):
    calls = 0

    def forward(self, *args):
        self.calls += 1
        return super().forward(*args) * (1 + 5e-4 * (self.calls - 1))


class ServesSkippedRows(PortableGemm):
    def forward_experts(self, x, expert_ids):
        return super().forward_experts(x, expert_ids.clamp(min=0))


@pytest.mark.parametrize(
    ("gemm_class", "case", "dtype", "message"),
    [
        (NarrowSums, "cancelling decode", torch.float16, "relative error"),
        (NarrowSums, "cancelling decode", torch.bfloat16, "relative error"),
        (NarrowSums, "cancelling prefill", torch.bfloat16, "relative error"),
        (NarrowSums, "inputs near 65504", torch.float16, "are NaN"),
        (AllZeros, "a single token", torch.bfloat16, "relative error 1 "),
        (HidesNan, "NaN in a token", torch.float16, "hid a NaN"),
        (Wavers, "decode of 16", torch.float16, "other bits"),
        (ServesSkippedRows, "experts, decode", torch.float16, "relative error"),
    ],
)
def test_a_wrong_kernel_fails(gemm_class, case, dtype, message):
    result = run_check(
        gemm.make_check("", lambda: gemm_class, BY_NAME[case], dtype, CPU)
    )
    assert result.status is Status.FAILED
    assert message in result.reason


def test_selftest_covers_every_gemm_that_the_hardware_declares():
    declared = {kernel.name for kernel in discover()["cpu"].quantized_gemms}
    assert {check.implementation for check in gemm.checks(CPU)} == declared


def test_the_reference_kernel_passes_the_whole_table():
    for case in CASES:
        for dtype in case.dtypes:
            result = run_check(
                gemm.make_check("", lambda: PortableGemm, case, dtype, CPU)
            )
            assert result.status is Status.PASSED, result


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("int4", (300, 1728), {"group_size": 96}),
        ("int8", (5, 1030), {"symmetric": True, "scale_dtype": torch.bfloat16}),
        ("Q4_K", (16, 2304), {}),
        ("F16", (16, 70), {}),
    ],
)
def test_the_check_at_load(name, shape, options):
    weight = random_weight(name, *shape, seed=0, **options)
    assert check_gemm(PortableGemm, weight, torch.float16) is None
    assert "relative error" in check_gemm(AllZeros, weight, torch.float16)


class WrongWhenBusy(PortableGemm):
    def forward(self, x, bias=None, out_dtype=None):
        out = super().forward(x, bias, out_dtype)
        if out.numel() > 50_000:
            out[-1, -64:] *= 8
        return out


class ExpertsWrongWhenBusy(PortableGemm):
    def forward_experts(self, x, expert_ids):
        out = super().forward_experts(x, expert_ids)
        if out.numel() > 50_000:
            out[-1, -64:] *= 8
        return out


def test_the_check_at_load_covers_experts():
    weight = random_weight("Q4_K", 256, 512, seed=0, num_experts=4)
    assert check_gemm(ExpertsWrongWhenBusy, weight, torch.float16) is None
    why = check_layer(ExpertsWrongWhenBusy, weight, torch.float16)
    assert "64 tokens on a layer of 256 x 512, in expert 3 of 4" in why
    assert check_layer(PortableGemm, weight, torch.float16) is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_fault_that_small_samples_miss_shows_on_the_layer(dtype):
    weight = random_weight("Q4_K", 1024, 512, seed=0)
    assert check_gemm(WrongWhenBusy, weight, dtype) is None
    assert "64 tokens on a layer of 1024 x 512" in check_layer(
        WrongWhenBusy, weight, dtype
    )
    assert check_layer(PortableGemm, weight, dtype) is None
