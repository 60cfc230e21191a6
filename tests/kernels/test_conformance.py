"""The conformance checks reject what they should, and selftest reports it."""

import json
import subprocess
import sys

import pytest
import torch

from platform_plugins.cli.main import main
from platform_plugins.kernels import torch_attention
from platform_plugins.kernels.conformance.compare import PaddedOutput
from platform_plugins.kernels.conformance.runner import Mismatch

without_a_card = pytest.mark.skipif(
    torch.cuda.is_available(), reason="selftest would check the card instead"
)


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (slice(0, 2), 0.0, "relative error 1 "),
        ((1, 0, 0), torch.nan, "1 of 16 values are NaN"),
        ((1, 0, 0), torch.inf, "infinity"),
        ((2, 0, 0), 1.0, "wrote 1 values outside"),
    ],
)
def test_a_wrong_output_is_rejected(where, value, message):
    output = PaddedOutput((3, 2, 4), torch.bfloat16, torch.device("cpu"))
    expected = torch.ones(2, 2, 4, dtype=torch.float64)
    output.tensor[:2] = 1
    assert output.compare(expected) == 0
    output.tensor[where] = value
    with pytest.raises(Mismatch, match=message):
        output.compare(expected)


def test_hiding_a_nan_is_rejected():
    output = PaddedOutput((1, 4), torch.float16, torch.device("cpu"))
    output.tensor.zero_()
    with pytest.raises(Mismatch, match="hid a NaN"):
        output.compare(torch.full((1, 4), torch.nan).double())


@without_a_card
def test_selftest_needs_only_torch_and_keeps_its_json_apart():
    code = (
        "import runpy, sys;"
        "sys.modules.update(vllm=None, pydantic=None, packaging=None);"
        "runpy.run_module('platform_plugins.cli', run_name='__main__')"
    )
    arguments = ["selftest", "--only", " cache", "--bench", "--json"]
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["summary"] == {"passed": 2, "failed": 0, "unsupported": 6}
    assert report["versions"]["torch"] == torch.__version__
    assert report["results"][0]["microseconds"] > 0
    assert "Not checked: the GPU kernels" in done.stderr


@without_a_card
def test_selftest_fails_when_a_kernel_raises(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch_attention, "paged_attention", lambda *_: 1 / 0)
    path = tmp_path / "report.json"
    assert main(["selftest", "--only", "one token", "--json", str(path)]) == 1
    assert "TORCH_PAGED: 0 passed, 2 failed" in capsys.readouterr().out
    result = json.loads(path.read_text())["results"][0]
    assert "ZeroDivisionError" in result["traceback"]


@without_a_card
def test_selftest_does_not_pass_by_checking_nothing(capsys):
    assert main(["selftest", "--only", "no such case"]) == 1
    assert "No check matches" in capsys.readouterr().out
