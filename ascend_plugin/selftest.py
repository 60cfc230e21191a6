"""What `vllm-platform selftest` checks on an NPU."""

import torch
import torch_npu  # noqa: F401 - adds the device to torch

from ascend_plugin.attention import conformance as attention
from ascend_plugin.gemm import conformance as gemm
from ascend_plugin.layers import conformance as layers
from ascend_plugin.sampling import apply_top_k_top_p
from ascend_plugin.startup import check_device
from platform_plugins.kernels.conformance import runner_kernels, scan
from platform_plugins.kernels.conformance.runner import Check


def open_device() -> torch.device:
    device = torch.device("npu", 0)
    torch.accelerator.set_device_index(device)
    check_device()
    return device


def checks(device: torch.device) -> list[Check]:
    tables = (scan, attention, gemm, layers)
    return [
        *(check for table in tables for check in table.checks(device)),
        *runner_kernels.checks(device, apply_top_k_top_p),
    ]
