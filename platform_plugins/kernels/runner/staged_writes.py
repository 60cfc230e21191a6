"""Apply the writes that the host staged for a device tensor."""

import torch
from torch import Tensor

from platform_plugins.kernels.runner.indexing import locate


def apply_write(
    output: Tensor,
    _stride: int,
    indices: Tensor,
    starts: Tensor,
    contents: Tensor,
    cu_lens: Tensor,
    _group_ids: None = None,
    **_launch: object,
) -> None:
    """Copy run `i` of `contents` to row `indices[i]` of `output`, from `starts[i]`.

    `output` is contiguous, `[num_rows]` or `[num_rows, width]`. `cu_lens` is
    `[num_writes]` and holds where each run ends.
    """
    target = indices.long() * output.stride(0) + starts
    if contents.shape[0] != indices.shape[0]:
        cu_lens = torch.nn.functional.pad(cu_lens, (1, 0))
        write, offset = locate(cu_lens, contents.shape[0])
        target = target[write] + offset
    output.view(-1)[target] = contents
