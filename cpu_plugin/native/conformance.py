"""What `vllm-platform selftest` checks of the C files beside this one."""

from functools import partial

import torch
import torch.nn.functional as F

from cpu_plugin.native import attention, fused, gated_delta, library
from platform_plugins.kernels.conformance import attention as attention_table
from platform_plugins.kernels.conformance import layers as layers_table
from platform_plugins.kernels.conformance.attention_inputs import Inputs
from platform_plugins.kernels.conformance.compare import TOLERANCES, compare
from platform_plugins.kernels.conformance.runner import Check, Unsupported, Verified
from platform_plugins.kernels.conformance.timing import Launch
from platform_plugins.kernels.gated_delta import causal_convolution, gated_delta_rule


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


def gated_delta_check(
    key_size: int, value_size: int, num_taps: int, dtype: torch.dtype
) -> Check:
    """Two sequences read a prompt, and then each decodes a token into another block."""

    def verify() -> Verified:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> torch.Tensor:
            wide = torch.randn(shape, generator=generator, dtype=torch.float32)
            return wide.to(dtype)

        widths = [2 * key_size, 2 * key_size, 4 * value_size]
        qkv, b, a = random(12, sum(widths)), random(12, 4), random(12, 4)
        taps, a_log, dt_bias = random(sum(widths), num_taps), random(4), random(4)
        window = qkv.new_zeros(2, num_taps - 1, sum(widths))
        state = qkv.new_zeros(2, 4, value_size, key_size, dtype=torch.float32)
        mixed, _ = causal_convolution(qkv.view(2, 6, -1), window, taps)
        heads = zip(mixed.split(widths, -1), (2, 2, 4), strict=True)
        query, key, value = (x.unflatten(-1, (count, -1)) for x, count in heads)
        decay = -a_log.float().exp() * F.softplus(a.float() + dt_bias).view(2, 6, 4)
        beta = 2 * b.float().sigmoid().view(2, 6, 4)
        expected, _ = gated_delta_rule(query, key, value, decay, beta, state)

        pools = (torch.cat([x, x]).fill_(torch.nan) for x in (window, state))
        layer = gated_delta.Layer(taps, a_log, dt_bias, 2, *pools)
        output = qkv.new_full((12, 4, value_size), torch.nan)
        advance = partial(gated_delta.advance, layer, [qkv, b, a], output)
        prompts, last = (x.clone() for x in torch.arange(12).view(2, 6).split(5, 1))
        first, second = torch.tensor([[2, 0], [1, 3]])
        advance(prompts, None, first)
        (launch := partial(advance, last, first, second))()
        actual, wanted = (x.reshape(12, -1).double() for x in (output, expected))
        return Verified(compare(actual, wanted, TOLERANCES[dtype]), launch)

    case = f"heads of {key_size} and {value_size}"
    return Check("gated delta", "native", case, dtype, torch.device("cpu"), verify)


def checks(device: torch.device) -> list[Check]:
    found = list(attention_table.checks(device, [NATIVE_PAGED]))
    if library.why_unavailable() is None:
        found += layers_table.checks("native", fused, device)
        found += [gated_delta_check(128, 128, 4, dtype) for dtype in TOLERANCES]
    return found
