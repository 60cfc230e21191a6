"""Top-k and top-p on the vendor's operator."""

from typing import Any

import torch
import torch_npu


def apply_top_k_top_p(
    logits: torch.Tensor,
    k: torch.Tensor | None,
    p: torch.Tensor | None,
    *_hints: Any,
    **_named: Any,
) -> torch.Tensor:
    if k is None and p is None:
        return logits
    return torch_npu.npu_top_k_top_p(
        logits,
        p=None if p is None else p.to(logits.dtype),
        # The kernel reads the kth value unchecked.
        k=None if k is None else k.int().clamp(1, logits.shape[1]),
    )
