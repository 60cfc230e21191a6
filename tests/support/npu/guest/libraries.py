"""The rest of torch-npu's and CANN's Python, as far as vllm-ascend imports it."""

import importlib.abc
import importlib.machinery
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch_npu

from tests.support.npu.operators import require

_SOC_910B3 = 223
_ND = 2
_ABSENT = ("torch_npu.", "fla_npu.", "acl.rt.")


class Unusable(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives modules whose names can be imported, and do nothing."""

    def find_spec(self, name, path, target=None):
        if f"{name}.".startswith(_ABSENT):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        module.__getattr__, module.__version__ = _anything, "9.9"


def _anything(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return mock.MagicMock(name=name)


def _operator_or_anything(operator, name):
    """The others are newer chips' types, and switches that an A2 does not need."""
    try:
        return getattr(torch.ops.npu, name) if operator(name) else None
    except AttributeError:
        return _anything(name)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **_):
        return super().__new__(cls, "npu")


class Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, "npu")


def _its_own(function):
    """Dynamo refuses one function under two names, and vllm-ascend adds CUDA's."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def _not_emulated(name):
    return lambda *_, **__: require(False, f"{name} is not emulated")


def install():
    import acl

    acl.__path__ = []
    sys.modules["vllm.cumem_allocator"] = None  # only CUDA's build has it
    sys.meta_path.append(Unusable())
    sys.modules["torch_npu.npu"] = npu = torch_npu.npu
    npu.__path__ = []
    npu.memory = _anything("memory")
    npu.Stream, npu.Event = Stream, Event
    npu.set_stream = torch.accelerator.set_stream
    for name in ("current_stream", "current_device", "set_stream", "synchronize"):
        setattr(npu, name, _its_own(getattr(npu, name)))
    npu.default_stream = _its_own(npu.current_stream)
    for name in ("memory_allocated", "memory_reserved", "memory_stats"):
        setattr(npu, name, getattr(torch.accelerator, name))
    npu.max_memory_reserved = torch.accelerator.max_memory_reserved
    npu.get_soc_version = lambda: _SOC_910B3
    npu.set_compile_mode = lambda jit_compile: None
    npu.config = SimpleNamespace(allow_internal_format=False)
    torch.distributed.is_hccl_available = lambda: True
    # The same bytes, for whoever keeps them alive.
    importlib.import_module("torch_npu._C")._weak_ref_tensor = torch.Tensor.detach
    # The fractal layout changes no tensor's shape or values.
    torch_npu.npu_format_cast = lambda tensor, acl_format, **_: tensor
    torch_npu.get_npu_format = lambda tensor: _ND
    torch_npu.__getattr__ = partial(_operator_or_anything, torch_npu.__getattr__)
    for name in ("_npu_paged_attention", "_npu_reshape_and_cache"):  # ATB's
        setattr(torch_npu, name, _not_emulated(name))
