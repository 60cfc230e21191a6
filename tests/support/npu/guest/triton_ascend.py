"""Triton's interpreter in place of triton-ascend, on the simulated device's memory."""

import math
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_map_only
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

from tests.support.interpreter import repair_interpreter
from tests.support.npu import counts
from tests.support.npu.memory import on_host
from tests.support.npu.operators import require

# A 910B3 has 20 and 40. The interpreter runs one program at a time.
_PROPERTIES = {"num_aicore": 2, "num_vectorcore": 2}


def _number(x):
    return int(x.handle.data.item() if isinstance(x, tl.tensor) else x)


def _window(offsets, sizes, strides):
    starts, sizes, steps = (map(_number, part) for part in (offsets, sizes, strides))
    return tuple(
        slice(start, start + size * step, step)
        for start, size, step in zip(starts, sizes, steps, strict=True)
    )


def _tensor(data, dtype, is_block=True):
    kind = tl.block_type(dtype, list(data.shape)) if is_block else dtype
    return tl.tensor(interpreter.TensorHandle(data, dtype), kind)


def extract_slice(ful, offsets, sizes, strides):
    return _tensor(ful.handle.data[_window(offsets, sizes, strides)].copy(), ful.dtype)


def insert_slice(ful, sub, offsets, sizes, strides):
    data = ful.handle.data.copy()
    data[_window(offsets, sizes, strides)] = sub.handle.data
    return _tensor(data, ful.dtype)


def get_element(src, indice):
    element = src.handle.data[tuple(map(_number, indice))]
    return _tensor(np.array([element]), src.dtype, is_block=False)


def _arange(semantic, start, end, **_):
    return _tensor(np.arange(start, end, dtype=np.int32), tl.int32)


def _on_device_memory(executor, args, kwargs):
    def lowered(tensor):
        is_reachable = tensor.device.type == "npu" or tensor.is_pinned()
        require(is_reachable or not tensor.numel(), "a kernel got the host's memory")
        return on_host(tensor) if tensor.device.type == "npu" else tensor

    counts["triton kernels"] += 1
    return tree_map_only(torch.Tensor, lowered, (list(args), kwargs))


def install():
    extension = ModuleType("triton.language.extra.cann.extension")
    vars(extension).update(
        extract_slice=extract_slice,
        insert_slice=insert_slice,
        get_element=get_element,
        sort=tl.sort,
    )
    cann = ModuleType("triton.language.extra.cann")
    cann.extension, tl.extra.cann = extension, cann
    sys.modules.update({cann.__name__: cann, extension.__name__: extension})

    utils = SimpleNamespace(get_device_properties=lambda device: _PROPERTIES)
    triton.runtime.driver._active = SimpleNamespace(
        utils=utils, get_benchmarker=lambda: None
    )
    # Its blocks can have any size, and not only powers of two.
    TritonSemantic.arange = _arange
    tl.core.validate_block_shape = math.prod
    repair_interpreter()
    interpreter.GridExecutor._init_args_hst = _on_device_memory
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    # There is nothing to time.
    Autotuner.run = lambda self, *args, **kwargs: self.fn.run(
        *args, **kwargs | self.configs[0].all_kwargs()
    )
