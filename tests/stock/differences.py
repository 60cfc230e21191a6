"""All that installing the plugins changes, in a server that vLLM alone can start.

The matrix fails on any other difference, and the manual's table is made from this one.
"""

import re
from dataclasses import dataclass

from tests.support.server import REPOSITORY

PAGE = REPOSITORY / "docs/installing.md"
_NVIDIA = ("t4", "a100", "rtx3090", "rtx4090", "h100", "b200")
_RADEON, _AMD = ("rx7900",), ("rx7900", "mi300x")


@dataclass(frozen=True)
class Difference:
    """`fact`, `before` and `after` are patterns for what engine.py reads."""

    dtype: str
    cards: str
    change: str
    reason: str
    chips: tuple[str, ...]
    fact: str
    before: str
    after: str
    only_on_0_35: bool = False

    def explains(self, comparison, fact):
        before, after = map(str, comparison.changes[fact])
        return (
            comparison.dtype == self.dtype
            and comparison.chip in self.chips
            and bool(re.match(self.fact, fact))
            and bool(re.match(self.before, before) and re.match(self.after, after))
        )


_MATMULS = r"(linear|moe)\."
DIFFERENCES = (
    Difference(
        "float16",
        "All",
        "cuBLAS adds up split-K parts in fp32",
        "It may add them in float16",
        _NVIDIA + _AMD,
        "cublas.float16",
        "True",
        "False",
    ),
    Difference(
        "float16",
        "All",
        "A hybrid model's state is float32, unless `--mamba-ssm-cache-dtype` is set",
        "The state is a running sum",
        _NVIDIA + _AMD,
        "cache_config.mamba_ssm_cache_dtype",
        "'auto'",
        "'float32'",
    ),
    Difference(
        "float16",
        "NVIDIA",
        "Humming runs without stream-K",
        "Stream-K adds slices in float16",
        _NVIDIA,
        "humming.batch_invariant",
        "False",
        "True",
    ),
    Difference(
        "float16",
        "NVIDIA from sm_80",
        "Marlin takes Humming's layers",
        "It splits K in fp32",
        _NVIDIA[1:],
        _MATMULS,
        "Humming",
        "Marlin",
    ),
    Difference(
        "float16",
        "T4, RTX 20",
        "Humming or Triton takes Marlin's layers, except in NVFP4",
        "Marlin's accumulators are float16 there",
        ("t4",),
        _MATMULS,
        "Marlin(?!NvFp4)",
        "Humming|Triton(W4A16|WNA16)",
    ),
    Difference(
        "float16",
        "NVIDIA",
        "`FLASH_ATTN` or `TRITON_ATTN` replaces `FLASHINFER`, a B200's default",
        "Its split-KV partials are float16",
        _NVIDIA,
        r"attention\.",
        "FLASHINFER$",
        "(FLASH|TRITON)_ATTN$",
    ),
    Difference(
        "float16",
        "Instinct, Radeon 6000 and 9060",
        "`TRITON_ATTN` takes `ROCM_ATTN`'s place",
        "It turns a query that overflows into zeros, and its HIP kernel's split-KV "
        "partials are float16",
        ("mi300x",),
        r"attention\.",
        "ROCM_ATTN$",
        "TRITON_ATTN$",
    ),
    Difference(
        "float16",
        "Radeon 7000",
        "Triton's experts take those of the RDNA3 kernel",
        "It adds atomically in float16",
        _RADEON,
        r"moe\.",
        "Rdna3WNA16Experts",
        "TritonWNA16Experts",
    ),
    Difference(
        "float16",
        "AMD, on vLLM 0.35",
        "vLLM's other integer kernels take Triton AWQ's layers",
        "Its accumulators are float16",
        _AMD,
        r"linear\.",
        "AutoAWQLinearMethod",
        "RDNA|TritonW4A16",
        only_on_0_35=True,
    ),
    Difference(
        "float32",
        "NVIDIA",
        "Our kernels serve compressed-tensors",
        "vLLM's load, and then refuse float32 in the first step",
        _NVIDIA,
        _MATMULS,
        "Marlin|Machete|Cutlass|FlashInfer|TritonOrCutlass",
        "Packed",
    ),
)


def table():
    rows = [
        f"| {row.dtype} | {row.cards} | {row.change} | {row.reason} |"
        for row in DIFFERENCES
    ]
    return "\n".join(["| dtype | Cards | Change | Why |", "|---|---|---|---|", *rows])


def page_with_table():
    """The page, with this table in place of its first."""
    return re.sub(r"(^\|.*\n)+", f"{table()}\n", PAGE.read_text(), count=1, flags=re.M)


if __name__ == "__main__":
    PAGE.write_text(page_with_table())
