"""Reorders vLLM's own quantized kernels, so that it takes one that sums in fp32.

None is removed: a format may have no other kernel. These are patches because vLLM can
be told only to disable a linear kernel, or to use one backend for all experts.
"""

import re
from enum import Enum
from functools import cache
from typing import Any

from vllm.triton_utils.dispatcher import register_kernels

from platform_plugins.hardware import Chip


@cache
def rank_stock_gemms(chip: Chip) -> None:
    def place(kernel: Any) -> int | None:
        name = (kernel.name if isinstance(kernel, Enum) else kernel.__name__).lower()
        found = (i for i, p in enumerate(chip.gemm_order) if re.search(p, name))
        return next(found, None)

    def ranked(kernels: list[Any], *_: Any) -> list[Any]:
        """Those that the chip names trade places. The rest stay where they are."""
        named = [kernel for kernel in kernels if place(kernel) is not None]
        in_order = iter(sorted(named, key=lambda kernel: place(kernel) or 0))
        return [next(in_order) if kernel in named else kernel for kernel in kernels]

    # Every list of linear and expert kernels passes through this function.
    module = "vllm.model_executor.layers.quantization.utils.humming.priority"
    register_kernels({f"{module}.prioritize_humming": ranked})
