"""A worker extension for a device that cannot compile vLLM's kernel for zeroing."""

from vllm.v1.worker import utils


class Uncompilable:
    def __getattr__(self, name):
        raise RuntimeError("the device's compiler rejects this kernel")

    __getitem__ = __getattr__


class Device:
    """Importing it is enough."""


utils._zero_kv_blocks_kernel = Uncompilable()
