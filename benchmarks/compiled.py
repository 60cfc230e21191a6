"""Counts what the compiler makes of our Triton kernels and of vLLM's, for each chip.

It needs no GPU. These are properties of the code, and not speeds. They are in float16,
for Llama 3 8B's heads and a 4096 x 4096 layer.

Resident warps are for one streaming multiprocessor, or one of AMD's SIMDs. Bytes loaded
adds up one thread's loads from global memory as they stand in the code, so it grows
with the tile and the pipeline. A load can move 16 bytes at most.
"""

import argparse
import os
import statistics
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from platform_plugins.kernels.conformance.attention import TRITON_PAGED
from platform_plugins.kernels.conformance.attention_cases import Case
from platform_plugins.kernels.conformance.attention_inputs import build
from platform_plugins.kernels.quantized.samples import random_weight
from platform_plugins.kernels.quantized.triton_gemm import TritonGemm
from tests.support.ahead_of_time import TARGETS, compiling_for

WIDTH = 4096


def attention(requests):
    from platform_plugins.attention.stock import TRITON_ATTN

    inputs, _ = build(
        Case("", requests, 32, 8, 128), torch.float16, torch.device("cpu")
    )
    output = torch.empty_like(inputs.query)
    return [kernel.prepare(inputs, output) for kernel in (TRITON_PAGED, TRITON_ATTN)]


def int4(num_tokens):
    from vllm.model_executor.kernels.linear.mixed_precision import triton_w4a16

    x = torch.empty(num_tokens, WIDTH, dtype=torch.float16)
    ours = TritonGemm(
        random_weight("int4", WIDTH, WIDTH, seed=0, group_size=128), x.dtype
    )
    words = partial(torch.empty, dtype=torch.int32)
    groups = WIDTH // 128
    theirs = (
        words(WIDTH, WIDTH // 8),
        x.new_empty(groups, WIDTH),
        words(groups, WIDTH // 8),
    )
    return [
        partial(ours, x),
        partial(triton_w4a16._triton_w4a16_gemm_impl, x, *theirs, 128),
    ]


@contextmanager
def as_vllm_sees(chip):
    """vLLM asks its platform for launch settings."""
    from vllm.model_executor.kernels.linear.mixed_precision import triton_w4a16
    from vllm.v1.attention.ops import triton_unified_attention

    platform = SimpleNamespace(
        is_rocm=lambda: chip.startswith("gfx"),
        is_xpu=lambda: False,
        is_device_capability_family=lambda family: chip == f"sm_{family}",
        fp8_dtype=lambda: torch.float8_e4m3fn,
    )
    rocm = SimpleNamespace(
        on_gfx1x=lambda: chip.startswith(("gfx11", "gfx12")),
        on_gfx950=lambda: chip == "gfx950",
    )
    with ExitStack() as stack:
        for module in (triton_w4a16, triton_unified_attention):
            stack.enter_context(mock.patch.object(module, "current_platform", platform))
        chips = {f"is_{name}": chip == name for name in ("gfx1100", "gfx1201")}
        stack.enter_context(mock.patch.multiple(triton_unified_attention, **chips))
        sys.modules["vllm.platforms.rocm"] = rocm
        stack.callback(sys.modules.pop, "vllm.platforms.rocm")
        yield


def counts(chip, launch):
    with as_vllm_sees(chip), compiling_for(chip) as compiled:
        launch()
    kernel = compiled[0]  # any second one only merges splits
    return (
        kernel.registers,
        kernel.spilled_bytes,
        round(kernel.shared_bytes / 1024),
        kernel.resident_warps,
        sum(kernel.load_bytes),
        f"{statistics.mean(kernel.load_bytes):.1f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["sm_75", "sm_80", "sm_90", "gfx1030", "gfx1100", "gfx1201"]
    parser.add_argument("--chips", nargs="+", choices=TARGETS, default=default)
    args = parser.parse_args()
    # With a card hidden on purpose, vLLM keeps Triton although it finds no driver.
    # It looks at import, so its kernels are imported only after this.
    os.environ.update(VLLM_PLATFORM_HARDWARE="none", CUDA_VISIBLE_DEVICES="")
    jobs = {
        "Attention, decode": attention(((1, 512),) * 8),
        "Attention, prefill": attention(((512, 512),)),
        "int4, 1 token": int4(1),
        "int4, 2,048 tokens": int4(2048),
    }
    print("Each cell is ours / vLLM's.\n")
    print(
        "| Chip | Kernel | Registers | Spilled bytes | Shared KiB | Resident warps "
        "| Bytes loaded | Bytes a load |\n|---|---|--:|--:|--:|--:|--:|--:|"
    )
    for chip in args.chips:
        for name, launches in jobs.items():
            pairs = zip(*(counts(chip, launch) for launch in launches), strict=True)
            cells = " | ".join(f"{ours} / {theirs}" for ours, theirs in pairs)
            print(f"| {chip} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
