"""Stands in for torch-npu. Like it, importing this adds the `npu` device to torch."""

import importlib
import pkgutil

import torch

from tests.support.npu import hccl, operators  # noqa: F401
from tests.support.npu import runtime as npu
from tests.support.npu.build import TORCH_NPU_VERSION

__version__ = TORCH_NPU_VERSION

torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend()
for _module in pkgutil.iter_modules(operators.__path__):
    importlib.import_module(f"{operators.__name__}.{_module.name}")
globals().update(operators.emulated)


def __getattr__(name):
    """Any operator of the wheel can be imported, as Transformers does, but not run."""
    if name not in operators.SCHEMAS:
        raise AttributeError(name)
    return lambda *args, **kwargs: operators.require(False, f"{name} is not emulated")
