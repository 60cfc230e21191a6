"""The guards' scan, the sampler and the runner's kernels, on the simulated device."""

import pytest
import torch

from ascend_plugin.sampling import apply_top_k_top_p
from platform_plugins.kernels import maxima, pools
from platform_plugins.kernels.conformance import runner_kernels, scan
from platform_plugins.kernels.conformance.runner import Status, run_check
from platform_plugins.kernels.runner import noise
from tests.support.npu import counts

NPU = torch.device("npu", 0)
CHECKS = {
    f"{check.case} {check.dtype}": check
    for check in scan.checks(NPU) + runner_kernels.checks(NPU, apply_top_k_top_p)
}


@pytest.mark.parametrize("name", CHECKS)
def test_it_is_right_and_sends_no_vocabulary_to_the_scalar_cores(name):
    verified = CHECKS[name].verify()
    counts.clear()
    verified.launch()
    assert counts["aicpu elements"] < 1000, counts
    assert counts["waits"] == 0


def test_a_scan_that_trusts_the_reduction_is_caught_at_start_up(monkeypatch):
    assert scan.check_scan(NPU) is None
    monkeypatch.setattr(maxima, "_REDUCTIONS_SHOW_NAN", ("npu",))
    assert "misread nan at column 0" in scan.check_scan(NPU)


def test_a_device_whose_products_do_not_wrap_is_caught(monkeypatch):
    multiply = torch.Tensor.mul_

    def saturating(x, factor):
        if x.device.type == "cpu" or x.dtype != torch.int32:
            return multiply(x, factor)
        return x.copy_((x.cpu().long() * factor).clamp(-(2**31), 2**31 - 1).int())

    monkeypatch.setattr(torch.Tensor, "mul_", saturating)
    result = run_check(CHECKS[f"{noise.gumbel_noise.__name__} torch.float32"])
    assert (result.status, "differ" in result.reason) == (Status.FAILED, True)


@pytest.mark.parametrize("padded", [False, True])
def test_blocks_of_a_pool_are_reached_without_copying_it(padded):
    memory = torch.ones(500, 96, dtype=torch.float16, device=NPU)
    pool = (memory[:, :64] if padded else memory).unflatten(1, (2, -1))
    ids = torch.tensor([7, 400]).to(NPU)
    counts.clear()
    pools.write_blocks(pool, ids, pools.read_blocks(pool, ids) * 3)
    pools.zero_blocks(pool, ids[:1])
    assert counts["largest copy"] == counts["aicpu elements"] == 0
    expected = torch.ones(500, 96)
    expected[7, : pool[0].numel()], expected[400, : pool[0].numel()] = 0, 3
    assert torch.equal(memory.cpu().float(), expected)
