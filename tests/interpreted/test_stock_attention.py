"""The adapters that put vLLM's own attention kernels on the conformance table."""

import ast
from pathlib import Path

import pytest
import torch
import vllm
from vllm.v1.attention.backends import fa_utils

from platform_plugins.attention import stock as stock_attention
from platform_plugins.kernels.conformance.attention import make_check
from platform_plugins.kernels.conformance.attention_cases import Case
from platform_plugins.kernels.conformance.attention_inputs import build
from platform_plugins.kernels.conformance.runner import Status, run_check
from tests.support.interpreter import repair_interpreter

CPU = torch.device("cpu")


@pytest.mark.full
@pytest.mark.parametrize("requests", [((9, 30), (1, 5)), ((1, 40),)])
def test_vllms_triton_kernel_agrees_with_the_reference(requests):
    repair_interpreter()
    features = {"sliding_window": 20, "soft_cap": 2.0, "sinks": True}
    case = Case("", requests, num_heads=2, num_kv_heads=1, **features)
    check = make_check(stock_attention.TRITON_ATTN, case, torch.float16, CPU)
    result = run_check(check)
    assert result.status is Status.PASSED, result.traceback or result.reason


def test_flash_attention_is_called_with_arguments_that_it_takes(monkeypatch):
    # Importing it needs a GPU driver, so its signature is read from the source.
    path = Path(vllm.__file__).parent / "vllm_flash_attn/flash_attn_interface.py"
    (signature,) = (
        node.args
        for node in ast.parse(path.read_text()).body
        if getattr(node, "name", None) == "flash_attn_varlen_func"
    )
    names = [argument.arg for argument in signature.args]
    monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", dict, raising=False)
    monkeypatch.setattr(fa_utils, "get_flash_attn_version", lambda **_: 3)
    inputs, _ = build(Case("", ((1, 1),)), torch.float16, CPU)
    passed = stock_attention.FLASH_ATTN.prepare(inputs, inputs.query)()
    assert set(names[: -len(signature.defaults)]) <= set(passed) <= set(names)
