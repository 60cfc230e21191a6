"""`selftest --tune` on the interpreter, with a simulated card's clock."""

import json
from dataclasses import replace

import pytest
import torch

from platform_plugins.cli.main import main
from platform_plugins.cli.tune import tune, undo
from platform_plugins.hardware import Chip
from platform_plugins.kernels import tuned
from platform_plugins.kernels.chips import assume_chip
from platform_plugins.kernels.conformance import timing
from platform_plugins.kernels.quantized.triton_gemm import kernels
from platform_plugins.kernels.quantized.triton_gemm.settings import tiling_for
from platform_plugins.kernels.triton_attention.settings import tilings_for
from platform_plugins.kernels.tuning.search import search
from platform_plugins.kernels.tuning.slots import Sizes, slots

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CPU = torch.device("cpu")
SMALL = Sizes(width=256, context=64, requests=2, rotated_bytes=0)


@pytest.fixture(autouse=True)
def _hopper_with_no_saved_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    tuned.saved.cache_clear()
    with assume_chip(Chip("sm_90", 4)):
        yield
    tuned.saved.cache_clear()


def card_that_likes(monkeypatch, current, **best):
    def microseconds(launches, device):
        launches[0]()
        return 10 + sum(abs(getattr(current(), k) - v) for k, v in best.items())

    monkeypatch.setattr(timing, "microseconds", microseconds)


def gemm_16():
    return tiling_for("sm_90", 16, False)


def test_faster_settings_are_saved_and_used(monkeypatch):
    default = gemm_16()
    tuned.save("gfx1100", "gemm/16", {"num_warps": 8})
    card_that_likes(monkeypatch, gemm_16, rows=128, num_stages=2)
    tune(CPU, "gemm/16", SMALL)
    tuned.saved.cache_clear()  # as in a new process
    assert gemm_16() == replace(default, rows=128, num_stages=2)
    assert tiling_for("gfx1100", 16, False).num_warps == 8
    undo("sm_90", ["gemm/16"])
    assert gemm_16() == default


@pytest.mark.full
def test_attention(monkeypatch):
    def decode():
        return tilings_for("sm_90", 64, False).decode

    card_that_likes(monkeypatch, decode, keys=128)
    tune(CPU, "attention/64/decode", SMALL)
    assert decode().keys == 128


def test_a_setting_that_is_fast_but_wrong_is_passed_over(monkeypatch):
    run, fastest = kernels.multiply.run, gemm_16().num_stages + 2

    def race(*args, **kwargs):
        run(*args, **kwargs)
        if gemm_16().num_stages == fastest:
            args[3][0] = 0

    monkeypatch.setattr(kernels.multiply, "run", race)
    card_that_likes(monkeypatch, gemm_16, num_stages=fastest)
    (slot,) = (slot for slot in slots(CPU, SMALL) if slot.name == "gemm/16")
    outcome = search("sm_90", replace(slot, checks=slot.checks[:1]))
    assert outcome.changes == {"num_stages": fastest - 1}
    assert f"{{'num_stages': {fastest}}} failed int4" in outcome.passed_over[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_format_1_opens(encoding):
    text = '{"format": 1,\r\n "chips": {"sm_90": {"gemm/16": {"num_warps": 8}}}}'
    tuned.path().parent.mkdir()
    tuned.path().write_bytes(text.encode(encoding))
    assert gemm_16().num_warps == 8


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([], "a list in place of an object"),
        ({"format": 2}, "its format is 2"),
        ({"format": 1, "chips": {"sm_90": {"gemm/16": {"rows": 48}}}}, "'rows' = 48"),
        ({"format": 1, "chips": {"sm_90": {"gemm/16": {"keys": 32}}}}, "has no keys"),
    ],
)
def test_a_bad_file_is_named(content, cause):
    tuned.path().parent.mkdir()
    tuned.path().write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"tuning.json.*{cause}"):
        gemm_16()


def test_it_says_so_without_a_gpu():
    with pytest.raises(SystemExit, match="torch sees no GPU"):
        main(["selftest", "--tune"])
