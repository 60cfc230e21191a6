"""CUDA graphs, at the device's boundary.

A capture notes each kernel with the very buffers and numbers that it was given: torch's
operators, compiled extensions, Triton launches and Inductor's kernels. A replay runs
those again, and none of the Python between them.
"""

import itertools
import weakref
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from tests.support.cards.counting import counts

_KEY = torch._C.DispatchKey
_capturing = None
alive = weakref.WeakSet()
_pools = defaultdict(weakref.WeakSet)
# Operators that are written in Python, and launch kernels themselves.
_PYTHON_NAMESPACES = ("vllm", "vllm_ir", "platform_plugins")


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self):
        self.kernels = []

    def capture_begin(self, pool=None, **_):
        if pool is not None:
            assert _pools.get(pool, True), "c10 refuses a pool whose graphs are gone"
            _pools[pool].add(self)
        self.record()

    def capture_end(self):
        counts["captures"] += 1
        alive.add(self)
        self.stop_recording()

    def record(self, is_running=True):
        """Operators must run unless they only write to tensors that exist."""
        global _capturing
        _capturing, self.is_running = self, is_running
        if not _recorder.depth:
            _recorder.__enter__()

    def stop_recording(self):
        global _capturing
        _capturing = None
        if not _recorder.depth:
            _recorder.__exit__(None, None, None)

    def replay(self):
        counts["replays"] += 1
        with torch.inference_mode():
            for kernel in self.kernels:
                kernel()


def capturing():
    return _capturing


class _Recorder(TorchDispatchMode):
    depth = 0
    """Inside an operator, vLLM may end one graph and begin the next."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _capturing is None:
            return operator(*args, **kwargs)
        if operator.namespace in _PYTHON_NAMESPACES:
            on_npu = any(x.device.type == "npu" for x in _tensors((args, kwargs)))
            keys = torch._C.DispatchKeySet(_KEY.PrivateUse1 if on_npu else _KEY.CPU)
            with self, mock.patch.object(self, "depth", self.depth + 1):
                return operator.redispatch(keys, *args, **kwargs)
        call = _bound(operator, args, kwargs)
        if not _capturing.is_running:
            _capturing.kernels.append(call)
            return tuple(kwargs[a.name] for a in operator._schema.arguments if a.is_out)
        result = operator(*args, **kwargs)
        inputs = {_memory(x) for x in _tensors((args, kwargs))}
        fresh = [_memory(x) not in inputs for x in _tensors(result)]
        if "empty" in operator.__name__:
            result.zero_()  # the kernels that would fill it do not run in a capture
        elif operator._schema.is_mutable or any(fresh):
            outputs = [x.detach() for x in _tensors(result)]
            _capturing.kernels.append(partial(_repeat, call, outputs, fresh))
        return result


_recorder = _Recorder()


def _repeat(call, outputs, fresh):
    for output, value, is_fresh in zip(outputs, _tensors(call()), fresh, strict=True):
        if is_fresh:
            output.copy_(value)


def _bound(function, args, kwargs):
    """A graph holds addresses, so it does not follow a tensor to new memory."""
    with _disable_current_modes():
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
    return partial(function, *args, **kwargs)


def _tensors(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def launching(kernel):
    def launch(*args, **kwargs):
        if _capturing is None:
            return kernel(*args, **kwargs)
        _capturing.kernels.append(_bound(kernel, args, kwargs))
        return None

    return launch


def _counted(kernel, *args):
    counts["compiled kernels"] += 1
    return kernel(*args)


@contextmanager
def graph(captured, pool=None, stream=None, **_):
    captured.capture_begin(pool)
    try:
        yield
    finally:
        captured.capture_end()


def capture_triton():
    interpret = launching(InterpretedFunction.run)

    def run(kernel, *args, grid, **kwargs):
        if callable(grid):  # on the host, and with the caller's own arguments
            grid = grid(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
        return interpret(kernel, *args, grid=grid, **kwargs)

    InterpretedFunction.run = run


def install():
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, graph
    # vLLM's platform looks for it in the module of its device.
    torch.cpu.graph_pool_handle = itertools.count(1).__next__
    torch.cuda.is_current_stream_capturing = lambda: _capturing is not None
    capture_triton()
    stock = CppPythonBindingsCodeCache.load_pybinding_async

    def load(*args, **kwargs):
        loaded = stock(*args, **kwargs)
        return lambda: launching(partial(_counted, loaded()))

    CppPythonBindingsCodeCache.load_pybinding_async = load
