"""The quantized matmuls compile for each chip, with the settings that the chip gets."""

import re
import subprocess
import sys

import pytest
import torch

from platform_plugins.hardware import find_chip
from platform_plugins.kernels import tuned
from platform_plugins.kernels.chips import launch_settings
from platform_plugins.kernels.quantized.samples import random_weight
from platform_plugins.kernels.quantized.triton_gemm import TritonGemm, settings
from tests.support import ahead_of_time
from tests.support.ahead_of_time import TARGETS, assert_fits, compiling_for

MAIN = ("sm_75", "sm_80", "sm_90", "gfx1030", "gfx1100", "gfx1201")
QUICK = ("sm_90", "gfx1100")
PREFILL = 2048


def check(architecture, name, dtype, token_counts, shape=(256, 1024), **options):
    weight = random_weight(name, *shape, seed=0, **{"group_size": 128, **options})
    gemm = TritonGemm(weight, dtype)
    with compiling_for(architecture) as compiled:
        for count in token_counts:
            x = torch.empty(count, shape[1], dtype=dtype)
            if weight.num_experts:
                gemm.forward_experts(x, torch.empty(count, dtype=torch.int32))
            else:
                gemm(x)
    assert_fits(compiled, architecture)
    matmuls = [kernel for kernel in compiled if kernel.name == "multiply"]
    if TARGETS[architecture].matrix_instruction and dtype != torch.float32:
        assert all(kernel.uses_matrix_unit for kernel in matmuls)
    return matmuls


@pytest.mark.parametrize("architecture", QUICK)
def test_int4_decode_and_prefill(architecture):
    assert len(check(architecture, "int4", torch.float16, [1, PREFILL])) == 2


@pytest.mark.full
@pytest.mark.parametrize("architecture", MAIN)
def test_every_tiling(architecture):
    counts = [
        tiling.tokens
        for tiling in launch_settings()[find_chip(architecture).family].gemm
    ]
    check(architecture, "int4", torch.float16, counts)


@pytest.mark.full
@pytest.mark.parametrize("architecture", sorted(set(TARGETS) - set(MAIN)))
def test_the_other_chips(architecture):
    check(architecture, "int4", torch.float16, [1, PREFILL])


@pytest.mark.full
@pytest.mark.parametrize("architecture", MAIN)
def test_the_costliest_encodings(architecture):
    # Q5_K needs the most registers, and 8 bits the most shared memory.
    dtype = torch.float16 if architecture == "sm_75" else torch.bfloat16
    check(architecture, "Q5_K", dtype, [PREFILL])
    check(architecture, "Q8_0", dtype, [1, PREFILL])


@pytest.mark.full
@pytest.mark.parametrize("name", ["fp8", "nvfp4", "MXFP4"])
@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "gfx1030", "gfx1100"])
def test_small_floats(architecture, name):
    check(architecture, name, torch.float16, [1, PREFILL], scale_dtype=torch.float32)


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["sm_86", "sm_90", "gfx1100"])
def test_plain_floats(architecture):
    check(architecture, "TQ2_0", torch.float16, [1])
    check(architecture, "F32", torch.float16, [PREFILL])


@pytest.mark.full
@pytest.mark.parametrize("architecture", QUICK)
def test_ragged_experts_lookup_and_float32(architecture):
    options = {"shape": (37, 576), "group_size": 64}
    check(architecture, "int4", torch.float16, [4], num_experts=6, **options)
    check(architecture, "int4", torch.float32, [PREFILL], **options)
    embedding = TritonGemm(random_weight("Q6_K", 16, 256, seed=0), torch.float16)
    with compiling_for(architecture) as compiled:
        embedding.lookup(torch.arange(3))
    assert_fits(compiled, architecture)


def hoppers_dot_products(monkeypatch, name, token_counts, num_experts=None):
    """The matrix instructions in the machine code of each kernel that is launched."""
    monkeypatch.setattr(ahead_of_time, "_describe", lambda kernel, _: kernel)
    weight = random_weight(name, 256, 1024, seed=0, num_experts=num_experts)
    gemm = TritonGemm(weight, torch.float16)
    with compiling_for("sm_90") as compiled:
        for count in token_counts:
            x = torch.empty(count, 1024).half()
            if num_experts:
                gemm.forward_experts(x, torch.empty(count, dtype=torch.int32))
            else:
                gemm(x)
    matmuls = [kernel for kernel in compiled if kernel.name == "multiply"]
    assert all(".target sm_90a" in kernel.asm["ptx"] for kernel in matmuls)
    return [set(re.findall(r"\b(HG?MMA)\.", k.asm["sass"])) for k in matmuls]


@pytest.mark.parametrize(
    ("name", "token_counts", "num_experts"),
    [
        ("Q4_K", [PREFILL], None),
        pytest.param("Q4_K", [1, 16, 32, 64], None, marks=pytest.mark.full),
        pytest.param("Q6_K", [64, PREFILL], 4, marks=pytest.mark.full),
        pytest.param("F16", [16, PREFILL], None, marks=pytest.mark.full),
    ],
)
def test_hopper_uses_no_asynchronous_dot(monkeypatch, name, token_counts, num_experts):
    found = hoppers_dot_products(monkeypatch, name, token_counts, num_experts)
    assert found == [{"HMMA"}] * len(token_counts)


@pytest.mark.full
def test_left_to_itself_triton_would_use_it(monkeypatch):
    monkeypatch.setattr(settings, "compiler_options", lambda family: {})
    assert hoppers_dot_products(monkeypatch, "Q4_K", [PREFILL]) == [{"HGMMA"}]


@pytest.mark.full
def test_nor_does_a_tuned_tile_bring_it_back(monkeypatch):
    with tuned.trying("sm_90", "gemm/16", {"rows": 128, "num_warps": 8}):
        assert hoppers_dot_products(monkeypatch, "Q4_0", [16]) == [{"HMMA"}]


def test_a_new_token_count_compiles_nothing_new():
    assert len(check("sm_90", "int4", torch.float16, [1, 2, 3, 7])) == 1


def test_every_row_of_the_table_has_a_target():
    assert {find_chip(name).family for name in TARGETS} == set(launch_settings())


@pytest.mark.full
def test_the_counts_of_compiled_code_can_be_printed():
    command = [sys.executable, "-m", "benchmarks.compiled", "--chips", *QUICK]
    table = subprocess.check_output(command, text=True)
    assert [table.count(f"| {chip} |") for chip in QUICK] == [4, 4]
