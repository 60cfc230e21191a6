"""row_scan.c, in place of `kernels.row_scan.scan_rows`."""

import torch

from cpu_plugin.native import library
from cpu_plugin.native.compiler import TYPES
from platform_plugins.kernels import row_scan


def scan_rows(
    logits: torch.Tensor,
    blank: bool,
    flat: bool,
    raw: torch.Tensor | None = None,
    read: bool = False,
) -> torch.Tensor:
    from_model = logits if raw is None else raw
    (stride, step), (raw_stride, raw_step) = logits.stride(), from_model.stride()
    if step != 1 or raw_step != 1:
        return row_scan.scan_rows(logits, blank, flat, raw, read)
    num_rows, width = logits.shape
    flags = logits.new_empty(num_rows, dtype=torch.int32)
    library.load().scan_rows(
        logits.data_ptr(),
        None if raw is None else raw.data_ptr(),
        flags.data_ptr(),
        num_rows,
        width,
        stride,
        raw_stride,
        TYPES[logits.dtype],
        TYPES[from_model.dtype],
        blank,
        flat,
        read,
        torch.get_num_threads(),
    )
    return flags
