"""Makes Triton's interpreter right for bfloat16 and float8.

It stores both as unsigned integers, and then multiplies, compares and casts those
integers or rounds them wrongly. Here each such operation goes through float32.
"""

import ast
from functools import cache

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tests.support.interpreter_speed import speed_up_interpreter

_EMULATED = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}


def _is_emulated(dtype):
    return dtype.scalar.name in _EMULATED


def _widen(handle):
    if not _is_emulated(handle.dtype):
        return handle
    dtype, _ = _EMULATED[handle.dtype.scalar.name]
    values = torch.from_numpy(handle.data.copy()).view(dtype).float()
    return TensorHandle(values.numpy(), tl.float32)


def _narrow(values, target):
    dtype, bits = _EMULATED[target.scalar.name]
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).to(dtype)
    return TensorHandle(rounded.view(bits).numpy(), target.scalar)


@cache
def repair_interpreter():
    """Safe to call more than once."""
    _repair_narrow_floats()
    speed_up_interpreter()
    _make_loop_indices_tensors()


def _make_loop_indices_tensors():
    """As the compiler does, so that a kernel can call `.to` on one."""

    def visit_for(self, loop):
        if not ast.unparse(loop.iter).startswith(("range", "tl.range")):
            return self.generic_visit(loop)
        loop.body[:0] = ast.parse(f"{loop.target.id} = {loop.target.id}").body
        return self.generic_visit(loop)  # which turns what is assigned into a tensor

    interpreter.ASTTransformer.visit_For = visit_for


def _repair_narrow_floats():
    cast_impl = InterpreterBuilder.cast_impl
    fp_to_fp = InterpreterBuilder.create_fp_to_fp
    binary_op = InterpreterBuilder.binary_op
    create_dot = InterpreterBuilder.create_dot

    def cast(self, source, target):
        if _is_emulated(target):
            return _narrow(_widen(source).data, target)
        return cast_impl(self, _widen(source), target)

    def convert(self, source, target, rounding):
        if _is_emulated(source.dtype) or _is_emulated(target):
            return cast(self, source, target)
        return fp_to_fp(self, source, target, rounding)

    def binary(self, left, right, operation):
        if not _is_emulated(left.dtype):
            result = binary_op(self, left, right, operation)
            if result.data.dtype == np.bool_:  # it gives comparisons the operands' type
                result.dtype = tl.int1
            return result
        values = operation(_widen(left).data, _widen(right).data)
        if values.dtype == np.bool_:
            return TensorHandle(values, tl.int1)
        return _narrow(values, left.dtype)

    def dot(self, left, right, *rest):
        return create_dot(self, _widen(left), _widen(right), *rest)

    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.create_fp_to_fp = convert
    InterpreterBuilder.binary_op = binary
    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.get_bf16 = lambda self, value: _narrow([value], tl.bfloat16)
