"""The PyTorch paged attention, on the conformance table."""

import pytest
import torch

from platform_plugins.kernels import torch_attention
from platform_plugins.kernels.attention_step import AttentionStep
from platform_plugins.kernels.conformance import check_attention
from platform_plugins.kernels.conformance.attention import TORCH_PAGED, make_check
from platform_plugins.kernels.conformance.attention_cases import CASES
from platform_plugins.kernels.conformance.runner import Status, run_check

LAYER = {"device": "cpu", "head_size": 64, "num_heads": 9, "num_kv_heads": 3}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_table(case):
    unsupported = case.cache_dtype or case.name == "rows with no key"
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        result = run_check(make_check(TORCH_PAGED, case, dtype, torch.device("cpu")))
        assert result.status is (Status.UNSUPPORTED if unsupported else Status.PASSED)


@pytest.mark.parametrize("heads_first", [False, True])
def test_new_tokens_are_written_to_their_slots_and_nowhere_else(heads_first):
    cache = torch.zeros(4, 16, 2, 64).transpose(1, 2)
    cache = cache.contiguous() if heads_first else cache
    table, slots = torch.tensor([[3, 1]]), torch.tensor([63, 16, -1])
    step = AttentionStep(2, [0, 2], [17], table, slots, all_have_slots=False)
    plan = torch_attention.plan_step(step, cache, 4, None)
    entries, expected = torch.randn(3, 2, 64), cache.clone()
    expected[3, :, 15], expected[1, :, 0] = entries[:2]
    torch_attention.write_cache(*entries.chunk(2, dim=-1), cache, plan)
    assert torch.equal(cache, expected)


def test_the_check_at_load_ignores_the_defaults_that_loading_sets():
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            why = check_attention(TORCH_PAGED, dtype=torch.float16, **LAYER)
    finally:
        torch.set_default_dtype(torch.float32)
    assert why is None


def test_the_check_at_load_says_why_it_failed(monkeypatch):
    def broken(query, cache, output, *rest):
        output.fill_(torch.nan)

    monkeypatch.setattr(torch_attention, "paged_attention", broken)
    assert "are NaN" in check_attention(TORCH_PAGED, dtype=torch.float16, **LAYER)
