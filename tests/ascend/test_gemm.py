"""AscendGemm on the simulated device, and the limits that the simulator holds it to."""

import gguf
import pytest
import torch
import torch_npu

from ascend_plugin.gemm import AscendGemm, conformance
from platform_plugins.kernels.conformance import check_gemm, check_layer, gemm
from platform_plugins.kernels.conformance.gemm_cases import CASES
from platform_plugins.kernels.conformance.runner import Status, run_check
from platform_plugins.kernels.quantized.samples import random_weight
from tests.support.npu import counts
from tests.support.npu.operators import Refused

NPU = torch.device("npu", 0)
HALF = torch.float16
BY_NAME = {case.name: case for case in CASES + conformance.CHIP_CASES}


def build(*args, dtype=HALF, **kwargs):
    weight = random_weight(*args, seed=0, **kwargs)
    return weight, AscendGemm(weight.to(NPU), dtype)


def run_case(gemm_class, name, dtype=HALF):
    return run_check(gemm.make_check("", lambda: gemm_class, BY_NAME[name], dtype, NPU))


def ones(*shape, dtype=HALF):
    return torch.ones(shape, dtype=dtype, device=NPU)


def test_the_table_passes():
    results = [run_check(c) for c in conformance.checks(NPU, full_size=False)]
    assert [r for r in results if r.status is Status.FAILED] == []
    assert {r.dtype for r in results if r.status is Status.UNSUPPORTED} == {"float32"}


@pytest.mark.full
def test_the_table_passes_at_full_size():
    results = [run_check(check) for check in conformance.checks(NPU)]
    assert [r for r in results if r.status is Status.FAILED] == []


def test_the_checks_at_load_accept_it():
    weight = random_weight("int4", 136, 256, seed=0, group_size=64).to(NPU)
    assert check_gemm(AscendGemm, weight, HALF) is None
    assert check_layer(AscendGemm, weight, HALF) is None


def test_the_check_at_load_reaches_the_end_of_a_real_head():
    class MisreadsTheLastPanel(AscendGemm):
        def __init__(self, weight, dtype):
            super().__init__(weight, dtype)
            self.matrix.codes_2_0.copy_(self.matrix.codes_0_0)

    weight = random_weight("int4", 152_064, 32, seed=0).to(NPU)
    assert "on a layer of 152064" in check_layer(MisreadsTheLastPanel, weight, HALF)


class FlipsOffsets(AscendGemm):
    def __init__(self, weight, dtype):
        super().__init__(weight, dtype)
        self.matrix.offsets.neg_()


@pytest.mark.parametrize("case", ["offset sign", "a single token", "experts, decode"])
def test_a_flipped_offset_sign_is_rejected(case):
    assert "relative error" in run_case(FlipsOffsets, case).reason


def test_sums_in_no_fixed_order_pass_only_while_they_are_right():
    def drifting(step):
        class Drifts(AscendGemm):
            calls = 0

            def forward(self, *args):
                self.calls += 1
                return super().forward(*args) * (1 + step * (self.calls - 1))

        return run_case(Drifts, "a single token").status

    assert drifting(5e-4) is Status.PASSED
    assert drifting(5e-2) is Status.FAILED


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0"])
def test_gguf_blocks_are_mapped_exactly(name):
    def error(dtype):
        weight, packed = build(name, 21, 96, dtype=dtype)
        kind = gguf.GGMLQuantizationType[name]
        expected = torch.from_numpy(gguf.dequantize(weight.data.numpy(), kind))
        rows = packed(torch.eye(96, dtype=dtype).to(NPU), None, torch.float32).cpu().T
        return ((rows - expected).abs() / expected.abs().clamp(min=1e-9)).max()

    assert error(HALF) == 0
    assert 0 < error(torch.bfloat16) <= 1 / 256


def test_a_wide_head_takes_one_launch_for_each_panel():
    _, packed = build("int4", 151_936, 32)
    counts.clear()
    assert packed(ones(1, 32)).shape == (1, 151_936)
    assert counts["npu_weight_quant_batchmatmul"] == 3


@pytest.mark.parametrize("name", ["int4", "Q4_0", "F16"])
def test_experts_take_one_launch_and_no_read(name):
    _, packed = build(name, 64, 128, num_experts=8, group_size=32)
    x, ids = ones(5, 128), torch.tensor([7, -1, 0, 7, 3]).int().to(NPU)
    counts.clear()
    packed.forward_experts(x, ids)
    assert (counts["npu_grouped_matmul"], counts["waits"]) == (1, 0)


@pytest.mark.parametrize(
    ("name", "rows", "settings"),
    [
        ("int4", 256, {"group_size": 32}),
        ("int4", 256, {"group_size": 32, "symmetric": True, "num_experts": 2}),
        ("int8", 256, {"group_size": 32}),
        ("Q4_0", 65_537, {}),
        ("Q4_0", 256, {"num_experts": 2}),
        ("Q8_0", 256, {}),
        ("BF16", 256, {"num_experts": 2}),
    ],
)
def test_weights_stay_about_as_small_as_the_file(name, rows, settings):
    weight, packed = build(name, rows, 64, **settings)
    in_file = weight.nbytes
    if name == "int4" and weight.zeros is not None:
        in_file -= weight.zeros.nbytes // 2  # a file packs two to a byte
    held = sum(buffer.untyped_storage().nbytes() for buffer in packed.buffers())
    assert held <= 1.15 * in_file
    assert not packed.state_dict()


@pytest.mark.parametrize(
    ("width", "settings", "reason"),
    [
        (48, {"group_size": 16}, "groups of 16"),
        (256, {"num_experts": 1025}, "at most 1024"),
    ],
)
def test_what_the_operators_rule_out_is_an_objection(width, settings, reason):
    weight = random_weight("int4", 8, width, seed=0, **settings).to(NPU)
    assert reason in AscendGemm.objection(weight, HALF)


@pytest.mark.parametrize("factor", [1e-6, 1e9])
def test_scales_that_float16_cannot_hold_are_an_objection(factor):
    weight = random_weight("int4", 8, 64, seed=0, scale_dtype=torch.bfloat16).to(NPU)
    weight.scales.mul_(factor)
    assert "out of that range" in AscendGemm.objection(weight, HALF)
    assert AscendGemm.objection(weight, torch.bfloat16) is None


def dense(m=2, k=64, n=8, groups=2, size=32, dtype=HALF, **changes):
    arguments = {
        "x": ones(m, k, dtype=dtype),
        "weight": ones(k, n, dtype=torch.int8),
        "antiquant_scale": ones(groups, n, dtype=dtype),
        "antiquant_group_size": size,
    }
    return torch_npu.npu_weight_quant_batchmatmul(**arguments | changes)


def grouped(ends=(1, 3), groups=(), **changes):
    arguments = {
        "antiquant_scale": [ones(2, *groups, 8)],
        "antiquant_offset": [ones(2, *groups, 8)],
        "group_list": torch.tensor(ends).to(NPU),
        "split_item": 2,
        "group_type": 0,
    }
    weight = ones(2, 64, 8, dtype=torch.int8)
    return torch_npu.npu_grouped_matmul([ones(3, 64)], [weight], **arguments | changes)


def test_the_simulator_adds_the_offset():
    assert dense(antiquant_offset=ones(2, 8) * 2).cpu().unique().tolist() == [192]
    assert grouped()[0].cpu().unique().tolist() == [128]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dense(n=65_536), "at most 65535"),
        (lambda: dense(k=65_536, groups=1, size=0), "at most 65535"),
        (lambda: dense(m=0), "empty"),
        (lambda: dense(groups=4, size=16), "multiple of 32"),
        (lambda: dense(groups=1, size=64), "multiple of 32"),
        (lambda: dense(size=0), "has shape"),
        (lambda: dense(dtype=torch.float32), "float16 or bfloat16"),
        (lambda: dense(x=ones(2, 64, dtype=torch.bfloat16)), "x's dtype"),
        (lambda: dense(x=ones(2, 80)[:, :64]), "contiguous"),
        (lambda: dense(dtype=torch.bfloat16, bias=ones(8).bfloat16()), "float32"),
        (lambda: grouped(ends=(1, 2)), "cover 2 of 3"),
        (lambda: grouped(ends=(4, 3)), "negative"),
        (lambda: grouped(groups=(2,)), "per channel only"),
        (lambda: grouped(antiquant_offset=None), "antiquant_offset"),
        (lambda: grouped(group_type=None), "group_type"),
        (lambda: grouped(group_list=ones(2, dtype=torch.int32)), "int64"),
    ],
)
def test_the_simulator_refuses(call, message):
    with pytest.raises(Refused, match=message):
        call()
