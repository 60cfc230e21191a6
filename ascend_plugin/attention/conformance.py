"""ASCEND_PAGED on the core's attention table, and on what only a card can confirm."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn.functional import pad

from ascend_plugin.attention import limits
from ascend_plugin.attention.layer import PagedAttention
from platform_plugins.kernels.conformance.attention import Implementation, make_check
from platform_plugins.kernels.conformance.attention_cases import CASES as CORE_CASES
from platform_plugins.kernels.conformance.attention_cases import Case
from platform_plugins.kernels.conformance.attention_inputs import Inputs
from platform_plugins.kernels.conformance.runner import Check, Unsupported
from platform_plugins.kernels.conformance.timing import Launch

_case = partial(Case, block_size=limits.BLOCK_SIZE)
_MIXED = ((35, 40), (1, 130), (5, 300))
_DECODE = ((1, 3), (1, 128), (1, 129), (1, 300))
_NAN = torch.nan

# Each tests a reading of the operator's documentation, or fills a gap in it.
ASSUMPTIONS = (
    _case("prompt past the mask", ((2200, 2200),), 2, 1, 128),
    _case("chunk past the mask", ((140, 4300), (1, 4200)), 2, 1, 128),
    # One key too many or too few is a third of this window.
    _case("window edge, mixed", _MIXED, sliding_window=3),
    _case("window edge, decode", _DECODE, sliding_window=3),
    _case("window past the mask", ((140, 2700), (1, 2500)), 2, 1, sliding_window=2100),
    _case("window over NaN, mixed", _MIXED, sliding_window=40, stale=_NAN),
    _case("window over NaN, decode", _DECODE, sliding_window=40, stale=_NAN),
    _case("fp32 scores, decode", _DECODE, values="large scores"),
    _case("fp32 scores, window", _DECODE, values="large scores", sliding_window=40),
    _case("fp32 sums, decode", ((1, 4000),), 2, 1, values="large values"),
    *(
        _case(f"head {size}, {name}, {step}", requests, 4, num_kv_heads, size)
        for size in limits.HEAD_SIZES
        for name, num_kv_heads in (("GQA", 2), ("MHA", 4))
        for step, requests in (("mixed", _MIXED), ("decode", _DECODE))
        if not limits.shape_objection(4, num_kv_heads, size)
    ),
    _case("head 256, window", _MIXED, 4, 1, 256, sliding_window=40),
    _case("MHA, window", _MIXED, 4, 4, sliding_window=40),
    _case("groups of 64", _MIXED, 64, 1),
)

# The core's other layouts and block sizes describe caches that this backend never has.
CASES = (
    *(
        replace(case, block_size=limits.BLOCK_SIZE)
        for case in CORE_CASES
        if (case.layout, case.block_size) == (Case.layout, Case.block_size)
    ),
    *ASSUMPTIONS,
)


def checks(device: torch.device) -> list[Check]:
    return [
        make_check(ASCEND_PAGED, case, dtype, device)
        for case in CASES
        for dtype in case.dtypes
    ]


def load_cases(layer: PagedAttention) -> tuple[Case, ...]:
    """A mixed step and a decode step, which take different paths in the operator."""
    return tuple(
        _case(
            "load",
            requests,
            sliding_window=layer.sliding_window and 20,
            soft_cap=layer.soft_cap,
            alibi=layer.alibi_slopes is not None,
        )
        for requests in (_MIXED, _DECODE)
    )


def _prepare(inputs: Inputs, output: torch.Tensor) -> Launch:
    query, device = inputs.query, inputs.query.device
    if query.dtype not in limits.DTYPES or inputs.sinks is not None:
        raise Unsupported("TORCH_PAGED serves float32 and sinks")
    if inputs.kv_cache.dtype != query.dtype:
        raise Unsupported("no float8 cache")
    if (inputs.query_start_loc.diff() > inputs.seq_lens).any():
        raise Unsupported("its plans hold no padding tokens")

    # The new tokens come out of the cache, so that the launch has to write them.
    entries = inputs.kv_cache.cpu().transpose(1, 2).contiguous()
    num_blocks, block_size, num_kv_heads, _ = entries.shape
    slots = inputs.slots()
    by_slot = entries.flatten(0, 1)
    key, value = by_slot[slots].to(device).chunk(2, dim=-1)
    by_slot[slots] = entries[0, 0].clone()

    _, num_heads, head_size = query.shape
    padding = (0, limits.padded_head_size(head_size) - head_size)
    planes = pad(torch.stack(entries.chunk(2, dim=-1)), padding).contiguous()
    kv_cache = planes.to(device).view(2, num_blocks, block_size, -1).transpose(0, 1)
    step = inputs.step(slots.to(device))
    layer = PagedAttention(
        num_heads,
        num_kv_heads,
        head_size,
        inputs.scale,
        inputs.sliding_window,
        inputs.soft_cap,
        inputs.alibi_slopes,
    )
    return partial(layer, query, (key, value), kv_cache, step, output)


ASCEND_PAGED = Implementation("ASCEND_PAGED", _prepare, capturable=False)
