"""What `vllm-platform selftest` checks of the C files beside this one."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F

from cpu_plugin.native import attention, fused, gated_delta, library, lora
from platform_plugins.kernels.attention_step import AttentionStep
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
        random = _random_tensors(dtype)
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


def encoder_check(
    head_size: int, num_heads: int, num_kv_heads: int, dtype: torch.dtype
) -> Check:
    def verify() -> Verified:
        random, starts = _random_tensors(dtype), [0, 1, 6, 43]
        query = random(43, num_heads, head_size)
        key, value = random(2, 43, num_kv_heads, head_size)
        output, nothing = torch.full_like(query, torch.nan), torch.empty(0)
        step = AttentionStep(43, starts, [], nothing, nothing, True)
        arguments = query, key, value, step, output, head_size**-0.5
        (launch := partial(attention.attend_to_whole_requests, *arguments))()
        expected = encoder_reference(query, key, value, starts, head_size**-0.5)
        return Verified(compare(output.double(), expected, TOLERANCES[dtype]), launch)

    name, case = NATIVE_PAGED.name, f"an encoder's heads of {head_size}"
    return Check("attention", name, case, dtype, torch.device("cpu"), verify)


def encoder_reference(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    starts: list[int],
    scale: float,
) -> torch.Tensor:
    heads = [x.double().transpose(0, 1) for x in (query, key, value)]
    requests = ([x[:, slice(*span)] for x in heads] for span in pairwise(starts))
    exact = [
        F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True)
        for q, k, v in requests
    ]
    return torch.cat(exact, dim=1).transpose(0, 1)


def lora_check(dtype: torch.dtype) -> Check:
    def verify() -> Verified:
        random, slots = _random_tensors(dtype), torch.tensor([2, -1, 0, 2])
        y, x, stack = random(4, 37), random(4, 203), random(3, 1, 37, 203)
        products = (stack[slots, 0].double() @ x[:, :, None].double())[:, :, 0]
        expected = y + 0.125 * products * (slots >= 0)[:, None]
        (launch := partial(lora.multiply, y, x, stack, slots, 0.125, True))()
        return Verified(compare(y.double(), expected, TOLERANCES[dtype]), launch)

    case = "two adapters and none"
    return Check("LoRA", "native", case, dtype, torch.device("cpu"), verify)


def _random_tensors(dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype)

    return random


def checks(device: torch.device) -> list[Check]:
    found = list(attention_table.checks(device, [NATIVE_PAGED]))
    if library.why_unavailable() is None:
        found += layers_table.checks("native", fused, device)
        found += [gated_delta_check(128, 128, 4, dtype) for dtype in TOLERANCES]
        found += [encoder_check(64, 4, 2, dtype) for dtype in TOLERANCES]
        found += [lora_check(dtype) for dtype in TOLERANCES]
    return found
