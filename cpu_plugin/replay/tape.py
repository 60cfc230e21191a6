"""Records the kernels that some code calls, to call them again on the same memory.

Whatever could make another run take another path spoils the tape.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cpu_plugin.replay import runs

# Other code, such as a user's hook, may count its calls or keep what it sees.
_PACKAGES = {"torch", "transformers", "vllm", "cpu_plugin", "platform_plugins"}
_KNOWN_CODE = _PACKAGES | sys.stdlib_module_names
# These hand a tensor's values to Python without calling an operator.
_READS = {"tolist", "numpy", "_to_dlpack"}
_ABOUT_TYPES = {"promote_types", "result_type"}
_ALLOCATIONS = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
# With the pointwise ones, operators whose result has a shape that no value can change.
_OPERATORS = {
    *("to", "_to_copy", "type_as", "contiguous", "reshape", "copy_", "cat", "stack"),
    *("arange", "zeros", "zeros_like", "pad", "embedding", "index_select", "mean"),
    *("linear", "matmul", "_linear_pointwise", "linear_dynamic_fp16", "layer_norm"),
    *("gelu", "gelu_new", "gelu_fast", "gelu_quick", "new_zeros", "flatten", "sum"),
    *("softmax", "logsumexp", "topk", "max", "gather", "scatter_", "masked_fill"),
    *("__and__", "__or__", "where"),
}
_COPIES = {"to", "_to_copy", "type_as", "contiguous", "reshape", "flatten", "clone"}
# Every layer has these, and `out=` spares them an allocation and a copy.
_WRITES_DIRECTLY: dict[object, Callable[..., object]] = {
    torch.ops.aten.add.Tensor: torch.add,
    torch.ops.aten.mul.Tensor: torch.mul,
    torch.ops.aten.cat.default: torch.cat,
    torch.ops.aten.index_select.default: torch.index_select,
}

_recording: "Tape | None" = None


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flaw: str | None = None
        """Why it must not be played."""
        self.num_bytes = 0
        """Of the intermediate results, all of which it keeps."""
        self._calls: list[runs.Call] = []
        self._pointed_at: list[torch.Tensor] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """It takes the place of any Python profiler."""
        collecting = gc.isenabled()
        gc.disable()  # a finalizer would look like the model's code
        sys.setprofile(self._note_python)
        try:
            with self, _listening(self):
                yield
        finally:
            sys.setprofile(None)
            if collecting:
                gc.enable()
        self._calls = list(runs.joined(self._calls))

    def call_whole(self, function: Callable[[], None]) -> None:
        """Runs it now, and as Python each time the tape is played."""
        with _listening(None):
            function()
        self._calls.append(function)

    def play(self) -> bool:
        """False if a C function returned an error, which stops it there."""
        return not any(call() for call in self._calls)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = partial(operator.op, *args, **kwargs or {})  # past its Python wrapper
        if _recording is not self:
            return call()
        with _listening(None):
            result = call()
            self._note_operator(operator, call, result)
        return result

    def _note_operator(self, operator: Any, call: partial[Any], result: Any) -> None:
        name = operator.overloadpacket.__name__
        if name in _ABOUT_TYPES:
            return
        mutates = operator._schema.is_mutable
        # torch.tensor() fills its memory before we see it, and then takes a view.
        if not mutates and name != "lift_fresh" and _are_views(result, call):
            return
        known = name in _OPERATORS or torch.Tag.pointwise in operator.tags
        if name in ("index", "index_put_"):  # a mask would pick any number of rows
            known = all(i is None or i.dtype.itemsize > 1 for i in call.args[1])
        results = result if isinstance(result, tuple) else (result,)
        if not all(map(torch.is_tensor, results)) or not (
            known or name in _ALLOCATIONS
        ):
            self._spoil(f"it calls {operator}")
        elif mutates:
            self._calls.append(partial(_in_place, call))
        else:
            self.num_bytes += sum(x.nbytes for x in results)
            if known:
                self._calls.append(
                    self._in_c(result, operator, call)
                    or _writing_into(result, operator, call)
                )

    def _in_c(self, result: Any, operator: Any, call: partial[Any]) -> runs.Call | None:
        if operator is not torch.ops.aten.add.Tensor or call.keywords:
            return None
        self._pointed_at += [*call.args, result]
        return runs.addition(call.args[0], call.args[1], result)

    def _note_python(self, frame: FrameType, event: str, function: Any) -> None:
        if _recording is not self:
            return
        if event == "call":
            module = frame.f_globals.get("__name__", "")
            if module.partition(".")[0] not in _KNOWN_CODE:
                self._spoil(f"it runs code from {module}")
        elif event == "c_call":
            if function.__name__ in _READS:
                self._spoil(f"it reads a tensor with {function.__name__}")
            elif function.__name__ == "data_ptr":
                self._pointed_at.append(function.__self__)

    def _spoil(self, why: str) -> None:
        self.flaw = self.flaw or why


def taped(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a C function, which returns nothing or else 0 when it succeeds."""

    def call(*arguments: Any) -> Any:
        if _recording is not None:
            _recording._calls.append(runs.CCall(function, arguments))
        return function(*arguments)

    return call


def unrecorded() -> AbstractContextManager[None]:
    """For code that prepares C's arguments, and need not run again."""
    return _listening(None)


@contextmanager
def _listening(tape: Tape | None) -> Iterator[None]:
    global _recording
    before, _recording = _recording, tape
    try:
        yield
    finally:
        _recording = before


def _are_views(results: Any, call: partial[Any]) -> bool:
    """Of the first argument, and at no offset that a tensor of indices gives."""
    if any(torch.is_tensor(x) and not x.is_floating_point() for x in call.args[1:]):
        return False
    source = _memory(call.args[0]) if call.args else None
    results = results if isinstance(results, list | tuple) else [results]
    return source is not None and all(_memory(x) == source for x in results)


def _memory(x: object) -> int | None:
    if isinstance(x, torch.Tensor) and x.layout == torch.strided:
        return x.untyped_storage().data_ptr()
    return None


def _writing_into(result: Any, operator: Any, call: partial[Any]) -> Callable[[], None]:
    if isinstance(result, tuple):
        return partial(_into_each, result, call)
    if operator.overloadpacket.__name__ in _COPIES:
        source = call.args[0]
        return partial(_in_place, partial(result.view(source.shape).copy_, source))
    if direct := _WRITES_DIRECTLY.get(operator):
        call = partial(direct, *call.args, **call.keywords, out=result)
        return partial(_in_place, call)
    return partial(_into, result, call)


def _in_place(call: Callable[[], object]) -> None:
    call()


def _into(result: torch.Tensor, call: Callable[[], torch.Tensor]) -> None:
    result.copy_(call())


def _into_each(results: tuple[torch.Tensor, ...], call: Callable[[], Any]) -> None:
    for result, value in zip(results, call(), strict=True):
        result.copy_(value)
