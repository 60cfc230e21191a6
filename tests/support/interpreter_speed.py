"""Takes the bookkeeping out of Triton's interpreter. Its arithmetic stays its own.

For each operator the interpreter works out types and shapes anew, which takes ten times
as long as the sum. They depend on the operands' types alone, so they are remembered.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_builder = interpreter.interpreter_builder
_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod"),
    *("and", "or", "xor", "lshift", "rshift"),
)
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# Every operator ends in these methods of the builder.
_ARITHMETIC = ("binary_op", "create_idiv", "create_addptr")


def speed_up_interpreter():
    # It computes every integer sum twice, for assertions that are switched off.
    _builder.options = replace(_builder.options, sanitize_overflow=False)
    TensorHandle.__post_init__ = lambda self: None
    _patch_language_once()
    _remember_types()
    for name in (*_OPERATORS, *_COMPARISONS):
        _remember_operator(f"__{name}__", is_reflected=False)
    for name in _OPERATORS:
        _remember_operator(f"__r{name}__", is_reflected=True)


def _patch_language_once():
    """It would do so at each launch, and at each call of a helper."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda kernel: interpreter._LangPatchScope()


def _remember_types():
    numpy_dtype, make_tensor = interpreter._get_np_dtype, tl.tensor.__init__
    make_block = tl.block_type.__init__
    numpy_dtypes, tensors, blocks = {}, {}, {}

    def get_numpy_dtype(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    def init_tensor(self, handle, type):
        if (fields := tensors.get(type.name)) is None:
            make_tensor(self, None, type)
            fields = tensors[type.name] = dict(vars(self))
        self.__dict__ = {**fields, "handle": handle}

    def init_block(self, element_ty, shape):
        key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
        if (fields := blocks.get(key)) is None:
            make_block(self, element_ty, shape)
            fields = blocks[key] = dict(vars(self))
        self.__dict__ = fields

    interpreter._get_np_dtype = get_numpy_dtype
    tl.tensor.__init__ = init_tensor
    tl.block_type.__init__ = init_block


def _remember_operator(name, is_reflected):
    stock = getattr(tl.tensor, name)
    shortcuts = {}

    def operator(self, other, **_):
        other = other.value if type(other) is tl.constexpr else other
        if type(other) is tl.tensor:
            key = (self.type.name, self.handle.data.dtype)
            key += (other.type.name, other.handle.data.dtype)
        elif type(other) in (int, float, bool):
            key = (self.type.name, self.handle.data.dtype, type(other), other)
        else:
            return stock(self, other)
        operands = (other, self) if is_reflected else (self, other)
        if key not in shortcuts:
            shortcuts[key] = _find_shortcut(partial(stock, self, other), *operands)
        shortcut = shortcuts[key]
        return shortcut(*operands) if shortcut else stock(self, other)

    setattr(tl.tensor, name, operator)


def _find_shortcut(run, left, right):
    """Watches the interpreter run an operator. If that comes to casts and one call of
    the builder, the shortcut makes them directly, and NumPy broadcasts."""
    dtypes = [x.dtype for x in (left, right) if type(x) is tl.tensor]
    is_pointer_last = type(right) is tl.tensor and right.dtype.is_ptr()
    if is_pointer_last or any(t.is_bf16() or t.is_fp8() for t in dtypes):
        return None
    with ExitStack() as stack:
        spies = {name: stack.enter_context(_spy_on(name)) for name in _ARITHMETIC}
        expected = run()
    calls = [(name, call) for name, spy in spies.items() for call in spy.call_args_list]
    if len(calls) != 1:
        return None
    ((name, call),) = calls
    method, (left_handle, right_handle, *rest) = getattr(_builder, name), call.args
    as_left, as_right = _converter(left, left_handle), _converter(right, right_handle)
    result_type = expected.type

    def shortcut(left, right):
        return tl.tensor(method(as_left(left), as_right(right), *rest), result_type)

    found = shortcut(left, right).handle.data
    assert found.dtype == expected.handle.data.dtype
    assert np.array_equal(found, expected.handle.data, equal_nan=True)
    return shortcut


def _spy_on(name):
    return mock.patch.object(_builder, name, wraps=getattr(_builder, name))


def _converter(operand, handle):
    """Makes of such an operand what the builder was given for it."""
    dtype, numpy_dtype = handle.dtype, handle.data.dtype
    if type(operand) is not tl.tensor:
        constant = TensorHandle(handle.data.reshape(-1)[:1].copy(), dtype)
        return lambda _: constant
    return lambda x: TensorHandle(x.handle.data.astype(numpy_dtype, copy=False), dtype)
