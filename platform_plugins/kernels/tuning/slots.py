"""What each entry of the tables is timed on, and what it must still get right."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from platform_plugins.kernels.chips import chip_of, launch_settings
from platform_plugins.kernels.conformance import (
    attention,
    attention_cases,
    gemm,
    timing,
)
from platform_plugins.kernels.conformance.attention_inputs import build
from platform_plugins.kernels.conformance.gemm_cases import Case as GemmCase
from platform_plugins.kernels.quantized.samples import random_weight
from platform_plugins.kernels.quantized.triton_gemm import TritonGemm
from platform_plugins.kernels.tuning.search import Slot

_HALVES = (torch.float16, torch.bfloat16)
# Between them, these take the most registers and the most shared memory.
_ENCODINGS = ("int4", "int8", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16")
_ATTENTION_CASES = (
    "mixed batch",
    "long decode",
    "speculative decode",
    "window and sinks",
    "soft cap",
    "ALiBi",
    "float8 e4m3 cache",
    "NaN in unused slots, mixed",
)


@dataclass(frozen=True)
class Sizes:
    """By default Llama 3 8B's."""

    width: int = 4096
    context: int = 2048
    requests: int = 16
    rotated_bytes: int = 256 << 20
    """So much is read in turn that nothing stays in the L2 cache."""


def slots(device: torch.device, sizes: Sizes) -> Iterator[Slot]:
    defaults = launch_settings()[chip_of(device).family]
    for head_size, tilings in defaults.attention.items():
        num_heads = max(4, sizes.width // head_size)
        shape = attention_cases.Case("", (), num_heads, num_heads // 4, head_size)
        timed = {
            "decode": ((1, sizes.context),) * sizes.requests,
            "prefill": ((sizes.context, sizes.context),),
        }
        for kind, requests in timed.items():
            full = replace(shape, name=f"full {kind}", requests=requests)
            cases = [full] + [
                replace(case, head_size=head_size)
                for case in attention_cases.CASES
                if case.name in _ATTENTION_CASES
            ]
            yield Slot(
                f"attention/{head_size}/{kind}",
                getattr(tilings, kind),
                # A decode tile's rows also decide which requests count as short.
                ("keys", "num_warps", "num_stages", *["rows"] * (kind == "prefill")),
                partial(_attention_timer, full, device, sizes),
                [
                    attention.make_check(attention.TRITON_PAGED, case, dtype, device)
                    for case in cases
                    for dtype in _HALVES
                ],
            )

    table = defaults.gemm
    for tiling in table:
        num_tokens = sizes.context if tiling is table[-1] else tiling.tokens
        square = GemmCase("", "int4", num_tokens, sizes.width, sizes.width)
        matmuls = [
            *(replace(square, name=name, encoding=name) for name in _ENCODINGS),
            GemmCase("ragged", "int4", num_tokens, 131, 576, 64),
            GemmCase("experts", "int4", 3 * num_tokens, num_experts=3),
        ]
        yield Slot(
            f"gemm/{tiling.tokens}",
            tiling,
            ("rows", "columns", "num_warps", "num_stages", "programs_per_core"),
            partial(_gemm_timer, num_tokens, device, sizes),
            [
                gemm.make_check("triton", lambda: TritonGemm, case, dtype, device)
                for case in matmuls
                for dtype in _HALVES
            ],
        )


def _attention_timer(
    case: attention_cases.Case, device: torch.device, sizes: Sizes
) -> Callable[[], float]:
    inputs, _ = build(case, torch.float16, device)
    output = torch.empty_like(inputs.query)
    launches = [
        attention.TRITON_PAGED.prepare(
            replace(inputs, kv_cache=inputs.kv_cache.clone()), output
        )
        for _ in range(1 + sizes.rotated_bytes // inputs.kv_cache.nbytes)
    ]
    return lambda: timing.microseconds(launches, device)


def _gemm_timer(
    num_tokens: int, device: torch.device, sizes: Sizes
) -> Callable[[], float]:
    """A square layer and a tall one, as attention and the MLP have."""
    weights = [
        random_weight("int4", height, sizes.width, seed=0, group_size=128).to(device)
        for height in (sizes.width, 4 * sizes.width)
    ]
    x = torch.randn(num_tokens, sizes.width, dtype=torch.float16, device=device)
    copies = 1 + sizes.rotated_bytes // sum(weight.nbytes for weight in weights)
    launches = [partial(TritonGemm(weight, x.dtype), x) for weight in weights * copies]
    return lambda: timing.microseconds(launches, device)
