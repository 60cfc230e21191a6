"""The Triton quantized matmuls, under the interpreter."""

from dataclasses import replace

import pytest
import torch

from platform_plugins.hardware import Chip
from platform_plugins.kernels.chips import assume_chip, launch_settings
from platform_plugins.kernels.conformance import check_gemm, check_layer
from platform_plugins.kernels.conformance.gemm import make_check
from platform_plugins.kernels.conformance.gemm_cases import CASES, Case
from platform_plugins.kernels.conformance.gemm_inputs import build_inputs, build_weight
from platform_plugins.kernels.conformance.runner import Status, run_check
from platform_plugins.kernels.quantized.dequantize import dequantize
from platform_plugins.kernels.quantized.samples import random_weight
from platform_plugins.kernels.quantized.triton_gemm import (
    TritonGemm,
    repack,
    unfused,
)

# NumPy remarks on each infinity and NaN, which these cases make on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CPU = torch.device("cpu")
BY_NAME = {case.name: case for case in CASES}
QUICK_AND_LARGE = ("ragged prefill", "experts, prefill", "cancelling prefill")
FUSED_GGUF = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
]


@pytest.fixture(autouse=True)
def _hopper():
    """Its large tiles take the interpreter the fewest steps."""
    with assume_chip(Chip("sm_90", 4)):
        yield


def assert_passes(case, dtype=torch.float16):
    result = run_check(make_check("triton", lambda: TritonGemm, case, dtype, CPU))
    assert result.status is Status.PASSED, result.traceback or result.reason


def is_slow(case):
    repeats_another = case.encoding not in ("int4", "int8", "F16", "TQ2_0", *FUSED_GGUF)
    is_large = case.num_tokens > 16 or case.in_features > 4096
    return repeats_another or (is_large and case.name not in QUICK_AND_LARGE)


def table():
    for case in CASES:
        # The dtype changes the unpacking, which the small cases cover.
        for dtype in case.dtypes[: 1 if case.num_tokens > 64 else None]:
            is_quick = (dtype == torch.float16 and not is_slow(case)) or case.name in (
                "a single token",
                "Q6_K",
            )
            marks = () if is_quick else pytest.mark.full
            yield pytest.param(case, dtype, id=f"{case.name}-{dtype}", marks=marks)


@pytest.mark.parametrize(("case", "dtype"), list(table()))
def test_the_table(case, dtype):
    assert_passes(case, dtype)


@pytest.mark.full
@pytest.mark.parametrize("family", ["sm_75", "sm_80", "gfx1100"])
@pytest.mark.parametrize("num_tokens", [1, 13, 40])
def test_other_chips_tiles(family, num_tokens):
    with assume_chip(Chip(family, 2)):
        assert_passes(Case("", "int4", num_tokens, 37, 576, 64, bias=True))
        assert_passes(Case("", "Q5_K", num_tokens, 16), torch.bfloat16)


@pytest.mark.full
@pytest.mark.parametrize("name", ["int4", "Q4_0", "Q6_K", "Q8_0"])
def test_whole_tiles_which_are_loaded_without_masks(name):
    for num_tokens in (4, 16, 64):
        assert_passes(Case("", name, num_tokens, 128, 256, symmetric=True))


def test_the_sum_that_overflows_in_the_stock_awq_kernel():
    from vllm.model_executor.layers.quantization.awq_triton import awq_gemm_triton

    case = replace(BY_NAME["80000 - 76800"], out_features=32)
    weight, x = (
        build_weight(case),
        build_inputs(case, torch.float16, CPU).x.contiguous(),
    )

    def as_awq(integers):
        # Every output has the same weights, so AWQ's order within a word is moot.
        return (integers.T[:, ::8].long() * 0x11111111).int().contiguous()

    integers, scales = dequantize(weight) + 8, weight.scales.T.contiguous()
    arguments = (as_awq(integers), scales, as_awq(weight.zeros), 8)
    assert (awq_gemm_triton(x / 4, *arguments) == 800).all()
    assert awq_gemm_triton(x, *arguments).isnan().all()
    assert (TritonGemm(weight, torch.float16)(x) == 3200).all()


@pytest.mark.parametrize("name", ["int4", "int8", *FUSED_GGUF])
def test_repacking_is_exact_and_compact(name, monkeypatch):
    monkeypatch.setattr(repack, "_CHUNK_WEIGHTS", 2 * 1024)
    weight = random_weight(name, 3, 1024, seed=1, group_size=32)
    gemm = TritonGemm(weight, torch.float32)
    assert [buffer.dtype for buffer in gemm.buffers()] == [torch.int32]
    assert gemm.data.nbytes <= 1.06 * weight.nbytes
    assert not gemm.state_dict()
    assert torch.equal(gemm.lookup(torch.arange(3)), dequantize(weight))


@pytest.mark.parametrize(
    "name",
    ["TQ2_0", "experts, TQ2_0, decode", "experts, TQ2_0, batch", "lookup, TQ2_0"],
)
def test_a_rare_type_goes_a_tile_at_a_time(name, monkeypatch):
    monkeypatch.setattr(unfused, "TILE_WEIGHTS", 1024)
    assert_passes(replace(BY_NAME[name], out_features=21))


def test_ids_out_of_range_read_nothing():
    x, ids = torch.ones(2, 128).half(), torch.tensor([-5, 10**6])
    experts = TritonGemm(random_weight("Q4_0", 8, 128, seed=0, num_experts=2), x.dtype)
    assert not experts.forward_experts(x, ids).any()
    assert (
        not TritonGemm(random_weight("Q4_0", 8, 128, seed=0), x.dtype).lookup(ids).any()
    )


def test_one_trace_serves_every_token_count():
    gemm = TritonGemm(random_weight("Q4_K", 16, 256, seed=0), torch.float16)
    weights = random_weight("int4", 16, 256, seed=0, num_experts=2)
    experts = TritonGemm(weights, torch.float16)

    def model(ids):
        x = gemm.lookup(ids)
        return gemm(x, None, torch.float32) + experts.forward_experts(x, ids % 2)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(torch.arange(5))
    with torch.compiler.set_stance("fail_on_recompile"):
        for ids in (torch.arange(2), torch.arange(40) % 16):
            assert torch.equal(compiled(ids), model(ids))


@pytest.mark.parametrize("num_experts", [None, 8])
def test_the_check_at_load(num_experts):
    weight = random_weight(
        "int4", 200, 576, seed=0, group_size=64, num_experts=num_experts
    )
    assert check_gemm(TritonGemm, weight, torch.float16) is None
    assert "float64" in check_gemm(TritonGemm, weight, torch.float64)


def test_tilings_are_listed_by_size():
    for tilings in (chip.gemm for chip in launch_settings().values()):
        assert [t.tokens for t in tilings] == sorted(t.tokens for t in tilings)


@pytest.mark.full
def test_the_check_of_a_whole_layer():
    weight = random_weight("Q4_K", 64, 256, seed=0)
    assert check_layer(TritonGemm, weight, torch.bfloat16) is None
