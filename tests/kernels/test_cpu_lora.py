"""lora.c against float64."""

import pytest
import torch

from cpu_plugin.native import lora, lora_wrapper
from cpu_plugin.native.lora import multiply


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(8, 2050), (1, 64), (3001, 16), (9, 1)]
)
@pytest.mark.parametrize("adds", [False, True])
def test_each_token_gets_its_own_adapter(dtype, outputs, inputs, adds):
    torch.manual_seed(0)
    stack = (torch.randn(3, 1, outputs + 2, inputs) / inputs**0.5).to(dtype)
    x, whole = torch.randn(4, inputs + 3)[:, :inputs], torch.randn(4, outputs + 9)
    slots, whole = torch.tensor([2, -1, 0, 2]), whole.to(dtype)
    stack[1] = x[1] = torch.nan  # neither is used
    exact = whole.to(torch.float64, copy=True)
    for token in (0, 2, 3):
        product = stack[slots[token], 0, :outputs].double() @ x[token].double()
        exact[token, 4:-5] = 0.5 * product + adds * exact[token, 4:-5]
    multiply(whole[:, 4:-5], x, stack, slots, 0.5, adds)
    bound = exact.abs() * torch.finfo(dtype).eps / 2 + 2e-6
    assert ((whole - exact).abs() <= bound).all()


def test_bad_slots_and_shapes_raise():
    y, x, stack = torch.zeros(1, 4), torch.ones(1, 8), torch.ones(2, 1, 4, 8)
    with pytest.raises(IndexError):
        multiply(y, x, stack, torch.tensor([2]), 1.0, True)
    with pytest.raises(ValueError, match="do not fit"):
        multiply(y, x[:, :7], stack, torch.tensor([0]), 1.0, True)
    assert not y.any()


def test_a_build_that_reads_the_wrong_adapter_is_passed_over(monkeypatch):
    def first_adapter(y, x, stack, slots, *arguments):
        multiply(y, x, stack, slots.clamp(max=0), *arguments)

    assert lora_wrapper.is_chosen.__wrapped__()
    monkeypatch.setattr(lora, "multiply", first_adapter)
    assert not lora_wrapper.is_chosen.__wrapped__()
