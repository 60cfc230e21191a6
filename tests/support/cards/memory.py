"""The device's memory, and the driver's calls that map it behind reserved addresses.

As on a card, touching a part of the extensible KV cache that is not mapped is a crash.
"""

import ctypes
import gc
import mmap
import types
import weakref
from collections import defaultdict
from contextlib import contextmanager, nullcontext

import torch

from tests.support.cards.driver import module

_GRANULE = 2 << 20
_MAP_FIXED = 0x10
_mmap = ctypes.CDLL(None).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


class VirtualMemory:
    """The methods of vLLM's `VmmDriver`."""

    dlpack_device_type = 1  # the CPU
    in_use = 0

    def reserve(self, size):
        return _anonymous(None, size, protection=0)

    def create(self, size, *_):
        self.in_use += size
        return size

    def release(self, handle):
        self.in_use -= handle

    def map(self, address, size, handle):
        _anonymous(address, size, mmap.PROT_READ | mmap.PROT_WRITE)

    def unmap(self, address, size):
        _anonymous(address, size, protection=0)

    def granularity(self, *_):
        return _GRANULE

    def _nothing(self, *_):
        return None

    ensure_context = set_access = free_reserved = uint8_tensor = _nothing


def _anonymous(address, size, protection):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (_MAP_FIXED if address else 0)
    return _mmap(address, size, protection, flags, -1, 0)


class SleepingAllocator:
    """The methods of vLLM's `CuMemAllocator`. What it discards wakes as zeros."""

    _parameters = weakref.WeakValueDictionary()

    @contextmanager
    def use_memory_pool(self, tag=None):
        yield
        # Now, since the collector no longer lists them once vLLM has frozen its heap.
        for item in gc.get_objects():
            if issubclass(type(item), torch.nn.Parameter) and not item.is_meta:
                self._parameters[id(item)] = item

    def cudagraph_pool(self):
        return nullcontext(torch.cpu.graph_pool_handle())

    def sleep(self, offload_tags, discardable=()):
        for parameter in self._parameters.values():
            if (storage := parameter.untyped_storage()).data_ptr() in discardable:
                storage.fill_(0)

    def wake_up(self, tags=None):
        pass

    def get_current_usage(self):
        return 0


def install(card):
    from vllm.utils import extensible_tensor, vmm_driver
    from vllm.v1.worker import extensible_kv_cache, gpu_worker

    allocator = types.SimpleNamespace(instance=None, get_instance=SleepingAllocator)
    module(
        "vllm.device_allocator.cumem", CuMemAllocator=allocator, cumem_available=True
    )
    if card.is_amd:
        from vllm.platforms import rocm_device_memory

        rocm_device_memory.exact_free_memory = lambda device: None  # it reads sysfs
    driver = VirtualMemory()
    vmm_driver.get_vmm_driver = extensible_tensor.get_vmm_driver = lambda: driver
    gpu_worker.vmm_unavailable_reason = lambda *_: None
    stock = extensible_tensor.ExtensibleTensor.__init__
    extensible_tensor.ExtensibleTensor.__init__ = lambda self, size, device, **rest: (
        stock(self, size, "cuda:0", **rest)
    )

    # Little more than vLLM's own margin, since it zeroes all that it gives the cache.
    total = extensible_kv_cache.KV_CACHE_MARGIN_FLOOR_BYTES * 9 // 8 + 12345
    torch.accelerator.get_memory_info = lambda *_: (total - driver.in_use, total)
    # What torch itself allocates is not counted.
    for api in (torch.accelerator, torch.cuda):
        api.memory_stats = lambda *_: defaultdict(int)
        api.reset_peak_memory_stats = lambda *_: None
        for name in ("memory_reserved", "memory_allocated", "max_memory_allocated"):
            setattr(api, name, lambda *_: 0)
    torch.cuda.set_per_process_memory_fraction = lambda *_: None
