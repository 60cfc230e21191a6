"""How much of the machine's memory the KV cache takes, and when."""

from functools import cache

import numpy as np
import psutil
import torch
from vllm.triton_utils.dispatcher import register_kernels
from vllm.utils.cpu_resource_utils import (
    get_cgroup_memory_limit,
    get_cgroup_memory_usage,
)

# The rest is for activations, the page cache and whatever else the machine runs.
_DEFAULT_SHARE = 0.2
_LARGEST_SHARE = 0.8


def default_cache_bytes(available: int, per_request: int, max_num_seqs: int) -> int:
    """A share of the free memory: no more than the requests can fill, and enough for
    one request of the longest length if the machine has that to spare."""
    size = min(int(available * _DEFAULT_SHARE), per_request * max_num_seqs)
    return min(max(size, per_request), int(available * _LARGEST_SHARE))


def memory_for_each(num_workers: int) -> tuple[int, int]:
    """One worker's share of the total and the free memory, inside any container."""
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    if (limit := get_cgroup_memory_limit()) is not None and limit < total:
        total = limit
        available = min(available, limit - (get_cgroup_memory_usage() or 0))
    return total // num_workers, available // num_workers


@cache
def register_lazy_cache_allocation() -> None:
    register_kernels({"vllm.v1.worker.utils._allocate_kv_cache_buffer": _lazy_zeros})


def _lazy_zeros(num_bytes: int, device: torch.device) -> torch.Tensor:
    # torch.zeros writes every page, which took 5 s a GiB in a virtual machine. NumPy
    # asks the system for pages that become real, and zero, on first use.
    return torch.from_numpy(np.zeros(num_bytes, dtype=np.int8))
