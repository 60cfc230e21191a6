"""A tape gives what the code would for new inputs, or says why it cannot."""

import gc
import sys
import weakref

import pytest
import torch
import torch._dynamo  # as vLLM has; torch would import it within the first recording

from cpu_plugin.native import fused
from cpu_plugin.quantized.native import NativeGemm
from cpu_plugin.replay.tape import Tape
from platform_plugins.kernels.quantized.samples import random_weight


@pytest.fixture(autouse=True)
def _as_in_a_worker():
    with torch.inference_mode():
        yield


def record(source, **names):
    """The expression runs as if it were in a model's file."""
    code, tape = compile(source, "model", "eval"), Tape()
    scope = {"__name__": "vllm.model", "torch": torch, "fused": fused, **names}
    with tape.recording():
        output = eval(code, scope)
    return tape, output, lambda: eval(code, scope)


@pytest.mark.parametrize(
    "source",
    [
        "fused.swiglu(fused.rms_norm(x + 1, x[0], 1e-5) * x)",
        "fused.add_rms_norm(x.T, x.T.sin(), None, 1e-5)[1]",
        "torch.zeros(4, 64).add_(x).mul_(x)",
        "torch.cat(x.chunk(2, dim=1)[::-1]).T.reshape(-1).half().float()",
        "x.gather(1, x.topk(2).indices).softmax(1).sum(0)",
        "x[x[:, :4].max(1).indices].T.contiguous()",
    ],
)
def test_playing_gives_the_codes_own_result(source):
    x = torch.randn(4, 64)
    tape, output, run = record(source, x=x)
    assert tape.flaw is None
    for _ in range(2):
        x.normal_()
        assert not torch.equal(output, run())
        assert tape.play()
        assert torch.equal(output, run())


@pytest.mark.parametrize(
    ("source", "flaw"),
    [
        ("x * 2 if x[0] > 0 else x", "is_nonzero"),
        ("x * x[0].item()", "item"),
        ("x * x.tolist()[0]", "tolist"),
        ("x * float(x.numpy()[0])", "numpy"),
        ("x[x > 0]", "index"),
        ("x.narrow(0, (x[0] > 0).long(), 2)", "narrow"),
        ("x + torch.randn(4)", "randn"),
        ("torch.tensor([1.0]).add_(x[0])", "lift_fresh"),
        ("hook(x)", "test_tape"),
    ],
)
def test_what_could_take_another_path_spoils_it(source, flaw):
    tape, _, _ = record(source, x=torch.randn(4), hook=lambda x: x + 1)
    assert flaw in tape.flaw


def test_a_whole_call_runs_as_python_each_time():
    x, seen = torch.zeros(1), []
    tape = Tape()
    with tape.recording():
        x.add_(1)
        tape.call_whole(lambda: seen.append(x.item()))
    assert tape.play()
    assert (tape.flaw, seen) == (None, [1, 2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "total", ["x + y", "x + y[0]", "x + y.float()", "x.add(y, alpha=3)"]
)
def test_a_residual_has_torchs_bits(dtype, total):
    x, y = torch.randn(2, 3, 50).to(dtype)
    tape, output, run = record(f"fused.rms_norm({total}, None, 0.5)", x=x, y=y)
    x.normal_()
    assert tape.play()
    assert torch.equal(output, run())


def test_a_layers_kernels_are_played_with_no_python_between_them():
    gemm = NativeGemm(random_weight("Q8_0", 128, 64, seed=0), torch.float16)
    x, calls = torch.randn(2, 64).half(), []
    source = "fused.rms_norm(x + fused.swiglu(gemm.forward(x)), None, 0.5)"
    tape, output, run = record(source, gemm=gemm, x=x)
    x.normal_()
    sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_name))
    tape.play()
    sys.setprofile(None)
    assert torch.equal(output, run())
    assert calls.count("<genexpr>") == 4  # in and out, for one call and for the end


def test_it_keeps_what_c_points_at():
    weight = torch.ones(8)
    alive = weakref.ref(weight)
    tape, *_ = record("fused.rms_norm(x, w, 0.0)", x=torch.ones(8), w=weight)
    del weight, _
    gc.collect()
    assert alive() is not None
    del tape
    gc.collect()
    assert alive() is None


def test_an_error_in_c_stops_it():
    gemm = NativeGemm(random_weight("Q8_0", 32, 64, seed=0), torch.float32)
    ids = torch.tensor([3])
    tape, output, run = record("gemm.lookup(ids)", gemm=gemm, ids=ids)
    ids[0] = 5
    assert tape.play()
    assert torch.equal(output, run())
    ids[0] = 10**6
    assert not tape.play()
