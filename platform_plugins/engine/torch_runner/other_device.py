"""Patches for an accelerator that is not CUDA's, where vLLM's GPU runner assumes it is.

Delete each when the runner uses `torch.accelerator` throughout, or asks the platform.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.worker.gpu import buffer_utils


class _SignedBuffer(buffer_utils.NonUvaBuffer):
    """Some devices cannot zero uint64, which holds addresses that we never read."""

    def __init__(self, size: Any, dtype: torch.dtype) -> None:
        super().__init__(size, torch.int64 if dtype == torch.uint64 else dtype)


def stand_in_for_cuda() -> None:
    # The grammar's and the pipeline's side streams are made through torch.cuda.
    torch.cuda.Stream = torch.Stream  # type: ignore[assignment, misc]
    # A partial, since Dynamo refuses to register one function under two names.
    torch.cuda.current_stream = partial(torch.accelerator.current_stream)  # type: ignore[assignment]
    torch.cuda.stream = lambda stream: stream or nullcontext()  # type: ignore[assignment, return-value]
    # vLLM takes pinned memory to mean that the device can read the host's.
    register_kernels({"vllm.utils.platform_utils.is_uva_available": lambda: False})
    buffer_utils.NonUvaBuffer = _SignedBuffer
