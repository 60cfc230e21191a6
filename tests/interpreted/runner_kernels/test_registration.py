import os
import subprocess
import sys
from pathlib import Path

import pytest

from platform_plugins.engine import torch_runner


def test_replacements_take_vllms_arguments():
    assert not list(torch_runner.misfits())


@pytest.mark.parametrize(
    ("replacement", "fits"),
    [
        (lambda logits: None, False),
        (lambda logits, expanded_idx_mapping, min_p, added: None, False),
        (lambda logits, expanded_idx_mapping, min_p, added=0: None, True),
    ],
    ids=["fewer", "more", "optional"],
)
def test_other_parameters_are_noticed(monkeypatch, replacement, fits):
    name = "vllm.v1.worker.gpu.sample.min_p.apply_min_p"
    monkeypatch.setitem(torch_runner.LAUNCHERS, name, replacement)
    expected = [] if fits else [f"{name} has other parameters"]
    assert list(torch_runner.misfits()) == expected


@pytest.mark.full
def test_sampling_without_triton():
    # vLLM looks for Triton once, on import, so this needs a process of its own.
    env = dict(os.environ, VLLM_TARGET_DEVICE="cpu")
    script = Path(__file__).with_name("without_triton.py")
    hide_triton = "import sys; sys.modules['triton'] = None"
    run = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    subprocess.run(
        [sys.executable, "-c", f"{hide_triton}; {run}"],
        env=env,
        cwd=script.parents[3],
        check=True,
    )
