"""The compiled device, and the host's view of its memory."""

import ctypes

import torch

from tests.support.npu.build import device_library

torch.utils.rename_privateuse1_backend("npu")
library = ctypes.CDLL(device_library())
library.await_memory.argtypes = [ctypes.c_void_p]


def variable(name):
    return ctypes.c_int64.in_dll(library, name)


def on_host(tensor):
    """A CPU tensor over the same bytes, which does not keep them alive."""
    storage = tensor.untyped_storage()
    host = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
