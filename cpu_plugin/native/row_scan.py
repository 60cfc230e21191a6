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
    if raw is not None:
        from_model = scan_rows(raw, False, flat, read=read)
        return row_scan.pack_flags(from_model, scan_rows(logits, blank, False))
    (num_rows, width), (stride, step) = logits.shape, logits.stride()
    if step != 1:
        return row_scan.scan_rows(logits, blank, flat, read=read)
    states = logits.new_empty(num_rows, dtype=torch.int32)
    library.load().scan_rows(
        logits.data_ptr(),
        states.data_ptr(),
        num_rows,
        width,
        stride,
        TYPES[logits.dtype],
        blank,
        flat,
        read,
        torch.get_num_threads(),
    )
    return states
