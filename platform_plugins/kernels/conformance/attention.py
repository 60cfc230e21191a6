"""Runs the paged-attention cases on an implementation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from platform_plugins.kernels import torch_attention
from platform_plugins.kernels.conformance.attention_cases import (
    CARD_CASES,
    CASES,
    LOAD_CASES,
    Case,
    Requests,
)
from platform_plugins.kernels.conformance.attention_inputs import Inputs, build
from platform_plugins.kernels.conformance.compare import PaddedOutput
from platform_plugins.kernels.conformance.runner import (
    Check,
    Mismatch,
    Unsupported,
    Verified,
    run_check,
)
from platform_plugins.kernels.conformance.timing import Launch, capture


@dataclass(frozen=True)
class Implementation:
    name: str
    prepare: Callable[[Inputs, torch.Tensor], Launch]
    """Does the host's part, or raises `Unsupported`. The launch writes the output."""
    capturable: bool = True
    is_stock: bool = False


def _prepare_triton(inputs: Inputs, output: torch.Tensor) -> Launch:
    # Imported late, since a CPU or an NPU may have no Triton.
    from platform_plugins.kernels.triton_attention import paged_attention

    return partial(paged_attention, output=output, **vars(inputs))


def _prepare_torch(inputs: Inputs, output: torch.Tensor) -> Launch:
    if inputs.kv_cache.dtype != inputs.query.dtype:
        raise Unsupported("no float8 cache")
    if (inputs.query_start_loc.diff() > inputs.seq_lens).any():
        raise Unsupported("its plans hold no padding tokens")
    plan = torch_attention.plan_step(
        inputs.step(), inputs.kv_cache, inputs.query.shape[1], inputs.sliding_window
    )
    return partial(
        torch_attention.paged_attention,
        inputs.query,
        inputs.kv_cache,
        output,
        plan,
        inputs.scale,
        inputs.soft_cap,
        inputs.alibi_slopes,
        inputs.sinks,
    )


TRITON_PAGED = Implementation("TRITON_PAGED", _prepare_triton)
TORCH_PAGED = Implementation("TORCH_PAGED", _prepare_torch, capturable=False)


def checks(
    device: torch.device, implementations: Sequence[Implementation] | None = None
) -> Iterator[Check]:
    """The whole table; by default on our kernel for this device."""
    on_card = device.type == "cuda"
    if implementations is None:
        implementations = [TRITON_PAGED if on_card else TORCH_PAGED]
    for implementation in implementations:
        for case in CASES + CARD_CASES if on_card else CASES:
            for dtype in case.dtypes:
                yield make_check(implementation, case, dtype, device)


def make_check(
    implementation: Implementation,
    case: Case,
    dtype: torch.dtype,
    device: torch.device,
    *,
    replay: bool = True,
) -> Check:
    replay = replay and implementation.capturable and device.type == "cuda"
    verify = partial(_verify, implementation, case, dtype, device, replay)
    return Check("attention", implementation.name, case.name, dtype, device, verify)


def check_attention(
    kernel: Implementation,
    *,
    device: torch.device | str,
    dtype: torch.dtype,
    head_size: int,
    num_heads: int,
    num_kv_heads: int,
    cases: Sequence[Case] = LOAD_CASES,
) -> str | None:
    """Runs small cases in a layer's shape. Returns why one failed, if so."""
    for case in cases:
        shaped = replace(
            case, num_heads=num_heads, num_kv_heads=num_kv_heads, head_size=head_size
        )
        check = make_check(kernel, shaped, dtype, torch.device(device), replay=False)
        # While a model loads, new tensors default to its device and dtype.
        with torch.device("cpu"):
            if reason := run_check(check).reason:
                return reason
    return None


def _verify(
    implementation: Implementation,
    case: Case,
    dtype: torch.dtype,
    device: torch.device,
    replay: bool,
) -> Verified:
    if case.beyond_vllm and implementation.is_stock:
        raise Unsupported("beyond what vLLM asks of its kernels")
    if dtype == torch.bfloat16 and not _has_bfloat16(device):
        raise Unsupported("the card has no bfloat16")
    inputs, expected = build(case, dtype, device)
    output = PaddedOutput(inputs.query.shape, dtype, device)
    launch = implementation.prepare(inputs, output.tensor)
    launch()
    error = output.compare(expected)
    if replay and case.layout != "far apart":  # would take a second 4 GiB
        captured, _ = build(case, dtype, device, _shortened(case.requests))
        captured_launch = implementation.prepare(captured, output.tensor)
        graph = capture([captured_launch])
        captured.copy_(inputs)
        output.reset()
        graph.replay()
        try:
            output.compare(expected)
        except Mismatch as why:
            raise Mismatch(f"replayed from a graph with other lengths: {why}") from why
    return Verified(error, launch)


def _shortened(requests: Requests) -> Requests:
    """As many requests, in another order, with fewer new and cached tokens."""
    return tuple(
        (-(-new // 2), -(-new // 2) + max(0, total - new) // 5)
        for new, total in reversed(requests)
    )


def _has_bfloat16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.is_bf16_supported(False)
