"""The table of paged-attention cases.

Most cases keep the default shape, since each new shape is another compile.
"""

from dataclasses import dataclass
from typing import Literal

import torch

Requests = tuple[tuple[int, int], ...]
Values = Literal[
    "normal", "large scores", "extreme scores", "large values", "saturating", "nan"
]

_EVERY_DTYPE = (torch.float16, torch.bfloat16, torch.float32)
_MIXED = ((37, 37), (1, 17), (7, 90), (1, 200))
_DECODE = ((1, 1), (1, 16), (1, 17), (1, 330))


@dataclass(frozen=True)
class Case:
    name: str
    requests: Requests = _MIXED
    """For each request: its new tokens, and its tokens in all."""
    num_heads: int = 8
    num_kv_heads: int = 2
    head_size: int = 64
    block_size: int = 16
    layout: Literal["slots first", "heads first", "far apart"] = "slots first"
    """Far apart: the last block begins past the reach of a 32-bit offset."""
    values: Values = "normal"
    stale: float = 99.0
    """What fills block 0, unused slots and blocks that the window has left behind."""
    sliding_window: int | None = None
    soft_cap: float | None = None
    alibi: bool = False
    sinks: bool = False
    cache_dtype: torch.dtype | None = None
    spare_tokens: int = 0
    """Rows of the query that belong to no request."""
    max_query_len: int | None = None
    """What the kernel is told, where that is not the truth."""
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16)
    beyond_vllm: bool = False
    """vLLM's own kernels make no promise here."""

    @property
    def num_tokens(self) -> int:
        return sum(new for new, _ in self.requests) + self.spare_tokens


_NAN = torch.nan

CASES = (
    Case("one token", ((1, 1),)),
    Case("prefill", ((150, 150),)),
    Case("later chunk", ((20, 1100),)),
    Case("decode", _DECODE),
    Case("long decode", ((1, 2100),), dtypes=_EVERY_DTYPE),
    Case("speculative decode", ((4, 260), (4, 4), (3, 66))),
    Case("mixed batch", dtypes=_EVERY_DTYPE),
    Case("heads-first cache", layout="heads first"),
    Case("64-bit offsets", ((9, 20), (1, 70)), layout="far apart"),
    Case("head 32, no groups", num_heads=2, head_size=32),
    Case("head 80, groups of 3", num_heads=6, head_size=80, stale=_NAN),
    Case("head 96, groups of 7", num_heads=7, num_kv_heads=1, head_size=96),
    Case("head 128, groups of 20", ((9, 30), (1, 140)), 20, 1, head_size=128),
    Case("head 256", num_heads=2, num_kv_heads=1, head_size=256),
    Case("head 512", ((9, 30), (1, 140)), 8, 1, head_size=512),
    Case("block 544", ((12, 550), (1, 545)), block_size=544),
    Case("block 1056", ((1, 1057), (1, 40)), block_size=1056, stale=_NAN),
    Case("window", sliding_window=20),
    Case("window over NaN", sliding_window=20, stale=_NAN),
    Case("window and sinks", ((40, 300), (1, 400)), sliding_window=150, sinks=True),
    Case("soft cap", soft_cap=1.5),
    Case("soft cap 50 at score 5000", soft_cap=50.0, values="saturating"),
    Case("ALiBi", alibi=True),
    Case("float8 e4m3 cache", cache_dtype=torch.float8_e4m3fn, stale=_NAN),
    Case("float8 e5m2 cache", _DECODE, cache_dtype=torch.float8_e5m2),
    Case("float8 e4m3fnuz cache", _DECODE, cache_dtype=torch.float8_e4m3fnuz),
    Case("raw scores of 500,000", values="large scores"),
    Case("raw scores of 1e10", values="extreme scores", beyond_vllm=True),
    Case("values near 65504", ((9, 200), (1, 200)), values="large values"),
    Case("NaN in unused slots, mixed", stale=_NAN),
    Case("NaN in unused slots, decode", _DECODE, stale=_NAN),
    Case("NaN in the inputs", ((20, 20), (1, 200), (1, 150), (1, 9)), values="nan"),
    Case("padded batch", ((1, 150), (1, 3), (0, 0), (0, 0)), spare_tokens=2),
    Case("rows with no key", ((1, 0), (12, 5), (1, 90)), stale=_NAN, beyond_vllm=True),
    Case("longer than announced", max_query_len=1, beyond_vllm=True),
    Case("shorter than announced", _DECODE, max_query_len=512),
)

# Small enough to run in a layer's own shape while a model loads.
LOAD_CASES = (Case("load", ((35, 40), (1, 130)), stale=_NAN),)

# Llama 3 8B's heads, at sizes that fill a card and take too long without one.
CARD_CASES = (
    Case("8B prefill", ((1024, 1024),), 32, 8, 128),
    Case("8B decode", ((1, 8000), *((1, 2 * n + 1) for n in range(139))), 32, 8, 128),
    Case("8B mixed", ((300, 2000), *((1, 500 * n) for n in range(1, 9))), 32, 8, 128),
)
