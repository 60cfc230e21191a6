"""The vendor's operators. Each takes its arguments as the real wheel's schema says."""

import re
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.npu import counts, launches
from tests.support.npu.build import vendor_schemas
from tests.support.npu.memory import library, on_host
from tests.support.npu.strictness import Refused

SCHEMAS = {
    name: name + rest
    for name, rest in re.findall(r"func: (\w+)(\(.*)", vendor_schemas())
}
_library = torch.library.Library("npu", "DEF")
emulated = {}


def require(condition, message):
    if not condition:
        raise Refused(message)


def operator(name, queued=False):
    """Registers an emulation, which gets every argument, with tensors on the host.

    `queued` ones can be delayed: see `launches`.
    """

    def register(function):
        # The compiled library calls it `input`, so it can only be given by position.
        _library.define(re.sub(r"\bself\b", "input", SCHEMAS[name], count=1))
        packet = emulated[name] = getattr(torch.ops.npu, name)
        call = partial(_call, name, packet.default._schema, function, queued)
        _library.impl(name, call, "PrivateUse1")
        return function

    return register


def _call(name, schema, function, queued, /, *args, **kwargs):
    counts[name] += 1
    counts["operators"] += 1
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    device, *others = {tensor.device for tensor in tensors}
    require(not others, f"{name} expected all tensors on the same device")
    defaults = {a.name: a.default_value for a in schema.arguments[len(args) :]}
    args, kwargs = tree_map_only(torch.Tensor, on_host, (args, defaults | kwargs))

    def compute():
        with torch.device("cpu"):
            return function(*args, **kwargs)

    if not (queued and launches.delayed):
        library.drain_queue()
        return tree_map_only(torch.Tensor, partial(_to_device, device), compute())

    # A first run gives the shapes of the results; its values are thrown away.
    like = compute() if schema.returns else None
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
    return results


def _to_device(device, result):
    placed = torch.empty(result.shape, dtype=result.dtype, device=device)
    on_host(placed).copy_(result)
    return placed
