"""What `vllm-platform selftest` checks of attention.c and layers.c."""

from functools import partial

import torch

from cpu_plugin.native import attention, fused, library
from platform_plugins.kernels.conformance import attention as attention_table
from platform_plugins.kernels.conformance import layers as layers_table
from platform_plugins.kernels.conformance.attention_inputs import Inputs
from platform_plugins.kernels.conformance.runner import Check, Unsupported
from platform_plugins.kernels.conformance.timing import Launch


def _prepare(inputs: Inputs, output: torch.Tensor) -> Launch:
    if why := library.why_unavailable():
        raise Unsupported(why)
    if inputs.kv_cache.dtype != inputs.query.dtype:
        raise Unsupported("no float8 cache")
    if inputs.soft_cap or inputs.alibi_slopes is not None or inputs.sinks is not None:
        raise Unsupported("TORCH_PAGED serves soft caps, ALiBi and sinks")
    step, num_heads = inputs.step(), inputs.query.shape[1]
    plan = attention.Plan(step, inputs.kv_cache, num_heads, inputs.sliding_window)
    return partial(plan.attend, inputs.query, inputs.kv_cache, output, inputs.scale)


NATIVE_PAGED = attention_table.Implementation(
    "NATIVE_PAGED", _prepare, capturable=False
)


def checks(device: torch.device) -> list[Check]:
    found = list(attention_table.checks(device, [NATIVE_PAGED]))
    if library.why_unavailable() is None:
        found += layers_table.checks("native", fused, device)
    return found
