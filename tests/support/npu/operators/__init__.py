"""The vendor's operators. Each takes its arguments as the real wheel's schema says."""

import re
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.npu import counts, launches, strictness
from tests.support.npu.build import vendor_schemas
from tests.support.npu.memory import library, on_host
from tests.support.npu.strictness import Refused

SCHEMAS = {
    name: name + rest
    for name, rest in re.findall(r"func: ([\w.]+)(\(.*)", vendor_schemas())
}
_library = torch.library.Library("npu", "DEF")
_defined = set()
emulated = {}


def require(condition, message):
    if not condition:
        raise Refused(message)


def operator(name, queued=False):
    """Registers an emulation, which gets every argument, with tensors on the host.

    `queued` ones can be delayed: see `launches`.
    """

    def register(function):
        base, _, overload = name.partition(".")
        _define(name)
        packet = emulated[base] = getattr(torch.ops.npu, base)
        schema = getattr(packet, overload or "default")._schema
        _library.impl(name, launcher(schema, function, queued), "PrivateUse1")
        return function

    return register


def define_the_rest():
    """So that they can be traced, which runs them. Their results are fresh memory."""
    for name in SCHEMAS.keys() - _defined:
        is_plain = hasattr(torch.ops.aten, name.partition(".")[0])
        if not is_plain and "Dimname" not in SCHEMAS[name]:  # which torch has dropped
            _define(name)
            _library.impl(name, partial(_unwritten, name), "PrivateUse1")


def _unwritten(name, /, *args, **kwargs):
    require(not strictness.is_capturing, f"{name} is not emulated")
    base, _, overload = name.partition(".")
    args, kwargs = tree_map_only(torch.Tensor, _like("meta"), (args, kwargs))
    shapes = getattr(getattr(torch.ops.npu, base), overload or "default")(
        *args, **kwargs
    )
    return tree_map_only(torch.Tensor, _like("npu"), shapes)


def _like(device):
    return partial(torch.empty_like, device=device)


def _define(name):
    _defined.add(name)
    # The compiled library calls it `input`, so it can only be given by position.
    _library.define(re.sub(r"\bself\b", "input", SCHEMAS[name], count=1))


def launcher(schema, function, queued=False):
    return partial(_call, schema, function, queued)


def defaults(schema, args):
    return {a.name: a.default_value for a in schema.arguments[len(args) :]}


def _call(schema, function, queued, /, *args, **kwargs):
    name = schema.name.partition("::")[2]
    counts[name] += 1
    counts["operators"] += 1
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    device, *others = {tensor.device for tensor in tensors}
    require(not others, f"{name} expected all tensors on the same device")
    written = tuple(kwargs[a.name] for a in schema.arguments if a.is_out)
    kwargs = defaults(schema, args) | kwargs
    args, kwargs = tree_map_only(torch.Tensor, on_host, (args, kwargs))

    def compute():
        with torch.device("cpu"):
            return function(*args, **kwargs)

    if not (queued and launches.delayed):
        library.drain_queue()
        results = tree_map_only(torch.Tensor, partial(_to_device, device), compute())
        return written or results

    # A first run gives the shapes of the results; its values are thrown away.
    like = compute() if schema.returns and not written else None
    results = tree_map_only(
        torch.Tensor, lambda t: torch.empty_like(t, device=device), like
    )
    outputs = [t for t in tree_leaves(results) if t is not None]
    targets = [on_host(output) for output in outputs]

    @torch.inference_mode()
    def launch():
        values = [t for t in tree_leaves(compute()) if t is not None]
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)

    launches.enqueue(launch, tensors + outputs)
    return written or results


def _to_device(device, result):
    placed = torch.empty(result.shape, dtype=result.dtype, device=device)
    on_host(placed).copy_(result)
    return placed
