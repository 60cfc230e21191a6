"""The simulated device is as unforgiving as the real one."""

import pytest
import torch
import torch_npu

from tests.support.npu import counts


def test_fresh_memory_is_nan():
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        assert torch.empty(5, dtype=dtype, device="npu").isnan().all()


def test_mixed_devices_are_refused():
    ones = torch.ones(3, device="npu")
    for other in ("cpu", "npu:1"):
        with pytest.raises(RuntimeError, match="same device"):
            ones + torch.ones(3, device=other)
    with pytest.raises(RuntimeError, match="same device"):
        torch_npu.npu_rms_norm(ones, torch.ones(3))


def test_float64_is_refused():
    with pytest.raises(RuntimeError, match="no float64"):
        torch.ones(3, device="npu").double()


def test_arguments_follow_the_real_schema():
    ones = torch.ones(3, device="npu")
    with pytest.raises(RuntimeError, match="eps"):
        torch_npu.npu_rms_norm(ones, ones, eps=1e-6)


@pytest.mark.parametrize(
    "read", [torch.Tensor.cpu, torch.Tensor.tolist, torch.nonzero, lambda t: t[t > 0]]
)
def test_reads_from_the_host_are_counted(read):
    values = torch.arange(4, device="npu")
    counts.clear()
    (values * 2).sum()
    assert counts["waits"] == 0
    read(values)
    assert counts["waits"] > 0


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="npu")


def put(count):
    index = torch.arange(count, device="npu")
    zeros(500, dtype=torch.int64)[index] = index


def scatter(width):
    zeros(1, width).scatter_(1, zeros(1, 3, dtype=torch.int64), 1)


def gather(count):
    zeros(8, 152_000).gather(1, zeros(8, count, dtype=torch.int64))


def copy(width):
    zeros(4, 8, 64)[:, :4, :width] = zeros(4, 4, width)


@pytest.mark.parametrize(
    ("call", "fast", "slow"),
    [(put, 100, 101), (scatter, 152_000, 1_300_000), (gather, 20, 300), (copy, 32, 31)],
)
def test_a_shape_can_send_an_operator_to_the_aicpu(call, fast, slow):
    counts.clear()
    call(fast)
    assert not counts["aicpu elements"]
    call(slow)
    assert counts["aicpu elements"]
