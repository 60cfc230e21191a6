"""The sentinel's Triton kernel."""

import pytest
import torch

from platform_plugins.kernels import row_scan, triton_row_scan
from platform_plugins.kernels.conformance import scan
from platform_plugins.kernels.conformance.runner import Status, run_check


def test_it_passes_the_table():
    for check in scan.checks(torch.device("cpu"), triton_row_scan.scan_rows):
        result = run_check(check)
        assert result.status is Status.PASSED, result


@pytest.mark.parametrize("blank", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_a_view_is_scanned_as_torch_does_and_its_padding_is_left(blank, flat):
    padded = torch.randn(3, 40)
    padded[0, 3], padded[1], padded[:, 33:] = torch.inf, 2, torch.nan
    expected = padded.clone()
    states = triton_row_scan.scan_rows(padded[:, :33], blank, flat)
    assert torch.equal(states, row_scan.scan_rows(expected[:, :33], blank, flat))
    torch.testing.assert_close(padded, expected, equal_nan=True)
