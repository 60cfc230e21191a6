"""Run the same call on vLLM's kernels, under Triton's interpreter, and on ours."""

import copy
import inspect
import sys
from contextlib import contextmanager
from functools import cache
from pkgutil import resolve_name

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.triton_utils.dispatcher import KernelOverride

from platform_plugins.engine.torch_runner.launchers import LAUNCHERS
from platform_plugins.engine.torch_runner.methods import METHODS
from platform_plugins.kernels.runner import host

aten = torch.ops.aten


class ForbidHostReads(TorchDispatchMode):
    """Fails on the operators that would make the host wait for a device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        op = func.overloadpacket
        assert op not in (
            aten._local_scalar_dense,
            aten.is_nonzero,
            aten.item,
            aten.nonzero,
            aten.masked_select,
            aten.repeat_interleave,
        ), f"{op} reads from the device"
        if op in (aten.index, aten.index_put, aten.index_put_):
            assert all(i is None or i.dtype != torch.bool for i in args[1])
        return func(*args, **(kwargs or {}))


@cache
def _replacements():
    overrides = {}
    for name, function in LAUNCHERS.items():
        original = resolve_name(name)
        overrides[id(original)] = KernelOverride(original, function)
    return [
        (module, name, overrides[id(value)])
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("vllm.v1.")
        for name, value in vars(module).items()
        if id(value) in overrides
    ] + [(owner, name, method) for (owner, name), method in METHODS.items()]


@contextmanager
def our_kernels(as_device=False):
    """What `register_runner_kernels` does, but undone on exit.

    `as_device` takes the paths meant for an accelerator and forbids host reads.
    """
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, replacement in _replacements():
            patch.setattr(owner, name, replacement)
        if as_device:
            patch.setattr(host, "_HOST_DEVICE_TYPE", "none")
            with ForbidHostReads():
                yield
        else:
            yield


def compare_runs(run, expected=None):
    """Check that `run()` returns the same tensors on every set of kernels."""
    if expected is None:
        expected = run()
    for as_device in (False, True):
        with our_kernels(as_device):
            actual = run()
        torch.testing.assert_close(
            *(
                [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
                for tree in (actual, expected)
            ),
            equal_nan=True,
        )
    return expected


def compare(module, name, *args, **kwargs):
    """Check a launcher's result and what it did to its arguments; returns both."""

    def run():
        own_args = [a.clone() if torch.is_tensor(a) else copy.copy(a) for a in args]
        return getattr(module, name)(*own_args, **kwargs), own_args

    return compare_runs(run)


def build(cls, **arguments):
    """With those of the arguments that this release of vLLM takes."""
    taken = inspect.signature(cls).parameters
    return cls(**{name: value for name, value in arguments.items() if name in taken})
