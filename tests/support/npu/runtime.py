"""`torch.npu`: the part of it that the real one shares with `torch.cuda`."""

import os
from types import SimpleNamespace

import torch

from tests.support.npu.memory import variable


def _find_cards():
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    variable("device_count").value = len(visible.split(","))


_find_cards()
os.register_at_fork(after_in_child=_find_cards)  # a forked worker opens them anew
variable("total_bytes").value = 4 << 30

synchronize = torch.accelerator.synchronize
current_stream = torch.accelerator.current_stream
current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index
device = torch.accelerator.device_index
mem_get_info = torch.accelerator.get_memory_info
max_memory_allocated = torch.accelerator.max_memory_allocated
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats
empty_cache = torch.accelerator.empty_cache

# Accepted, with no effect: the simulated matmuls always sum in fp32.
matmul = SimpleNamespace(cube_math_type=None)
CubeMathType = SimpleNamespace(USE_FP32_ADD=4)
utils = SimpleNamespace(
    is_support_inf_nan=lambda: os.environ.get("INF_NAN_MODE_FORCE_DISABLE") != "1"
)


def Stream(device=None, priority=0):
    return torch.Stream(device or "npu")


def Event(enable_timing=False, blocking=False, interprocess=False):
    return torch.Event("npu")


def stream(chosen):
    return chosen


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return variable("device_count").value


def get_device_properties(device=None):
    total = variable("total_bytes").value
    return SimpleNamespace(name="Ascend910B3", total_memory=total)


def get_device_name(device=None):
    return get_device_properties(device).name


def manual_seed_all(seed):
    """Random numbers come from the CPU's generator."""


def _is_in_bad_fork():
    return False
