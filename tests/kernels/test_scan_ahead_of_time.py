"""The sentinel's Triton kernel, compiled for each chip."""

import pytest
import torch

from platform_plugins.kernels.triton_row_scan import scan_rows
from tests.support.ahead_of_time import TARGETS, compiling_for


@pytest.mark.full
@pytest.mark.parametrize("architecture", TARGETS)
def test_it_fits_in_registers(architecture):
    logits = torch.empty(2, 151_936, dtype=torch.float16)
    with compiling_for(architecture) as compiled:
        scan_rows(logits, True, True, read=True)
        scan_rows(logits.float(), True, True, logits, read=True)
    assert [kernel.spilled_bytes for kernel in compiled] == [0, 0]
