"""What vllm-ascend adds to torch-npu's operators, and all operators' shapes.

Schemas are read from the two wheels, and the shape functions are torch-npu's own.
"""

import re
import runpy
import sys
from contextlib import suppress
from functools import partial
from types import ModuleType

import torch
import torch_npu

from tests.support.npu import operators
from tests.support.npu.build import guest_packages
from tests.support.npu.operators import attention
from tests.support.npu.operators.layers import add_rms_norm, normalize

_library = torch.library.Library("_C_ascend", "DEF")


def npu_add_rms_norm_bias(x1, x2, gamma, beta, epsilon):
    _, rstd, total = add_rms_norm(x1, x2, gamma, epsilon)
    y, _ = normalize(x1.float() + x2.float(), gamma, epsilon)
    return (y if beta is None else y + beta).to(x1.dtype), rstd, total


def npu_gemma_rms_norm(x, gamma, epsilon):
    y, rstd = normalize(x.float(), 1 + gamma.float(), epsilon)
    return y.to(x.dtype), rstd


def _define_extension():
    (binary,) = guest_packages().glob("vllm_ascend/vllm_ascend_C*.so")
    pattern = rb"\0(\w+)(\([ -~]*\) *->[ -~]+)(?=\0)"
    for name, rest in re.findall(pattern, binary.read_bytes()):
        with suppress(RuntimeError):  # a string that only looks like a schema
            _library.define((name + rest).decode())
    for function in (npu_add_rms_norm_bias, npu_gemma_rms_norm):
        name = function.__name__
        schema = getattr(torch.ops._C_ascend, name).default._schema
        _library.impl(name, operators.launcher(schema, function), "PrivateUse1")
        _library.impl(name, partial(_shapes, schema, function), "Meta")
    # Its allocator for sleep mode is left out, which vllm-ascend allows for.
    sys.modules["vllm_ascend.vllm_ascend_C"] = ModuleType("vllm_ascend_C")


def _shapes(schema, function, *args, **kwargs):
    return function(*args, **operators.defaults(schema, args) | kwargs)


def install():
    attention.is_cann_9_2 = True
    operators.define_the_rest()
    shapes = guest_packages() / "torch_npu_meta.py"
    torch_npu.shape_functions = runpy.run_path(str(shapes))
    _define_extension()
