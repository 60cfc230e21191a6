"""Each CPU matmul against a float64 one."""

import pytest
import torch

from cpu_plugin.dense import (
    FbgemmGemm,
    NativeDenseGemm,
    OneDnnGemm,
    PortableGemm,
    check_dense_gemm,
)

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
GEMMS = [OneDnnGemm, NativeDenseGemm, FbgemmGemm, PortableGemm]
each_gemm = pytest.mark.parametrize("gemm", GEMMS)


class NarrowGemm(PortableGemm):
    """Wrong on purpose: its partial sums are kept in 16 bits."""

    def __init__(self, weight):
        self.parts = [PortableGemm(part) for part in weight.chunk(8, dim=1)]

    def __call__(self, x, bias):
        parts = zip(self.parts, x.chunk(8, dim=-1), strict=True)
        return sum(gemm(part, None) for gemm, part in parts)


def run(gemm, x, weight, bias=None):
    if not gemm.supports(weight):
        pytest.skip(f"{gemm.__name__} does not take this weight on this CPU")
    return gemm(weight)(x, bias)


@each_gemm
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1,), (17,), (1, 130)])
@pytest.mark.parametrize("width", [4100, 4128])
def test_rounds_once(gemm, dtype, shape, width):
    torch.manual_seed(0)
    x = torch.randn(*shape, width).to(dtype)
    weight, bias = (torch.randn(203, width) / 64).to(dtype), torch.randn(203).to(dtype)
    output = run(gemm, x, weight, bias)
    exact = x.double() @ weight.double().T + bias.double()
    assert output.dtype == dtype
    # Half a step of the output type, plus the noise of an fp32 sum.
    bound = exact.abs() * torch.finfo(dtype).eps / 2 + 2e-5
    assert ((output.double() - exact).abs() <= bound).all()


@each_gemm
def test_sums_may_pass_65504_but_results_may_not(gemm):
    x = torch.zeros(1, 512, dtype=torch.float16)
    x[0, 0], x[0, 300] = 40_000, 38_400
    weight = torch.zeros(2, 512, dtype=torch.float16)
    weight[:, 0], weight[:, 300] = 2, torch.tensor([-2, 2])
    assert run(gemm, x, weight).tolist() == [[3200, torch.inf]]


@each_gemm
@pytest.mark.parametrize("magnitude", [1e-12, 1e12])
def test_bfloat16_keeps_its_range(gemm, magnitude):
    weight = (torch.randn(8, 32) * magnitude).bfloat16()
    assert torch.equal(run(gemm, torch.eye(32).bfloat16(), weight), weight.T)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_check_at_load_rejects_16_bit_sums(dtype):
    assert check_dense_gemm(PortableGemm, dtype) is None
    assert "off from a float64 matmul" in check_dense_gemm(NarrowGemm, dtype)


@each_gemm
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_bad_weight_is_not_clamped(gemm, dtype, value):
    weight = torch.zeros(4, 32, dtype=dtype)
    weight[1, 0] = value
    output = run(gemm, torch.full((1, 32), 0.01, dtype=dtype), weight)
    assert output.isfinite().tolist() == [[True, False, True, True]]


@pytest.mark.parametrize("gemm", [NativeDenseGemm, FbgemmGemm])
@pytest.mark.parametrize("num_tokens", [1, 9])
def test_scaled_rows_lose_no_small_weight(gemm, num_tokens):
    weight = torch.full((19, 32), 3 * 2.0**-24, dtype=torch.float16)
    if not gemm.supports(weight):
        pytest.skip(f"{gemm.__name__} does not run on this CPU")
    layer, factors = gemm(weight), 2.0 ** -torch.arange(19.0)
    assert layer.scale_rows(factors)
    output = layer(torch.full((num_tokens, 32), 2.0**15, dtype=torch.float16), None)
    assert torch.equal(output, (3 / 16 * factors).half().expand(num_tokens, -1))
