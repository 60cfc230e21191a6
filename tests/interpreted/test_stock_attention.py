"""The adapters that put vLLM's own attention kernels on the conformance table."""

import pytest
import torch

from platform_plugins.attention import stock as stock_attention
from platform_plugins.kernels.conformance.attention import make_check
from platform_plugins.kernels.conformance.attention_cases import Case
from platform_plugins.kernels.conformance.runner import Status, run_check

CPU = torch.device("cpu")


@pytest.mark.full
@pytest.mark.parametrize("requests", [((9, 30), (1, 5)), ((1, 40),)])
def test_vllms_triton_kernel_agrees_with_the_reference(requests):
    features = {"sliding_window": 20, "soft_cap": 2.0, "sinks": True}
    case = Case("", requests, num_heads=2, num_kv_heads=1, **features)
    check = make_check(stock_attention.TRITON_ATTN, case, torch.float16, CPU)
    result = run_check(check)
    assert result.status is Status.PASSED, result.traceback or result.reason
