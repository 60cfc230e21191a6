"""Paged attention compiles for each chip, with the settings that the chip gets."""

import pytest
import torch

from platform_plugins.attention.stock import TRITON_ATTN
from platform_plugins.hardware import find_chip
from platform_plugins.kernels.chips import launch_settings
from platform_plugins.kernels.conformance.attention_cases import Case
from platform_plugins.kernels.conformance.attention_inputs import build
from platform_plugins.kernels.triton_attention import paged_attention, settings
from tests.support.ahead_of_time import TARGETS, assert_fits, compiling_for
from tests.support.commands import run

MAIN = ("sm_75", "sm_80", "sm_90", "gfx1030", "gfx1100", "gfx1201")
QUICK = ("sm_90", "gfx1100")
EVERY_FEATURE = {
    "block_size": 544,
    "sliding_window": 4096,
    "soft_cap": 50.0,
    "alibi": True,
    "sinks": True,
    "cache_dtype": torch.float8_e4m3fn,
}


def check(architecture, dtype, head_size, **features):
    # A prompt beside a long decode takes both tilings and the merge.
    case = Case("", ((40, 40), (1, 200)), head_size=head_size, **features)
    inputs, _ = build(case, dtype, torch.device("cpu"))
    with compiling_for(architecture) as compiled:
        paged_attention(output=torch.empty_like(inputs.query), **vars(inputs))
    assert {kernel.name for kernel in compiled} == {"attend", "merge_splits"}
    assert_fits(compiled, architecture)
    if TARGETS[architecture].matrix_instruction and dtype != torch.float32:
        assert all(k.uses_matrix_unit for k in compiled if k.name == "attend")


@pytest.mark.parametrize(
    "architecture",
    [a if a in QUICK else pytest.param(a, marks=pytest.mark.full) for a in TARGETS],
)
def test_the_common_layer(architecture):
    check(architecture, torch.float16, 128)


@pytest.mark.full
@pytest.mark.parametrize("architecture", MAIN)
def test_small_and_large_heads(architecture):
    check(architecture, torch.float16, 64)
    check(architecture, torch.float16, 256)
    check(architecture, torch.float16, 512)


def stock_kernel_fits_heads_of_512(architecture):
    case = Case("", ((40, 40), (1, 200)), 8, 1, head_size=512)
    inputs, _ = build(case, torch.float16, torch.device("cpu"))
    with compiling_for(architecture) as compiled:
        TRITON_ATTN.prepare(inputs, torch.empty_like(inputs.query))()
    return compiled[0].shared_bytes <= TARGETS[architecture].shared_kib * 1024


@pytest.mark.full
def test_where_vllms_own_kernel_fits_heads_of_512():
    chips = ("sm_75", "sm_86", "gfx1030", "gfx1100")
    code = (
        f"from {__name__} import stock_kernel_fits_heads_of_512 as fits\n"
        f"print([fits(chip) for chip in {chips}])"
    )
    # With a card hidden on purpose, vLLM keeps Triton although it finds no driver.
    hidden = {"VLLM_PLATFORM_HARDWARE": "none", "CUDA_VISIBLE_DEVICES": ""}
    done = run("python", "-c", code, **hidden)
    expected = [find_chip(chip).stock_head_size is None for chip in chips]
    assert done.stdout.endswith(f"{expected}\n"), done.stderr


@pytest.mark.full
@pytest.mark.parametrize("architecture", MAIN)
def test_every_feature_at_once(architecture):
    dtype = torch.float16 if architecture == "sm_75" else torch.bfloat16
    check(architecture, dtype, 96, **EVERY_FEATURE)


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["sm_75", "gfx1100"])
def test_float32(architecture):
    check(architecture, torch.float32, 128)


def test_every_row_of_the_table_has_a_target():
    assert {find_chip(name).family for name in TARGETS} == set(launch_settings())


@pytest.mark.parametrize(
    ("architecture", "family"),
    [
        ("sm_103", "sm_100"),
        ("sm_121", "sm_120"),
        ("gfx1102", "gfx1100"),
        ("gfx942:sramecc+:xnack-", "instinct"),
        ("sm_70", "sm_70"),
    ],
)
def test_relatives_share_settings(architecture, family):
    assert find_chip(architecture).family == family
    assert settings.tilings_for(family, 80, False)
