"""Keeps the tensors of a queued launch alive until it has run.

torch-npu launches from a second thread. Memory reused before that thread gets to it
is the likely cause of the "!!!" that long prompts gave on some of its builds.
"""

from collections import deque
from typing import Any, NamedTuple

import torch
import torch_npu

MAX_HELD_BYTES = 256 << 20


class _Batch(NamedTuple):
    done: Any
    tensors: list[torch.Tensor]
    num_bytes: int


class InFlight:
    def __init__(self, max_bytes: int = MAX_HELD_BYTES) -> None:
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self._unfenced: list[torch.Tensor] = []
        self._batches: deque[_Batch] = deque()

    def hold(self, *tensors: torch.Tensor) -> None:
        """Keeps them until the device has passed the next `fence`."""
        self._unfenced += tensors

    def fence(self) -> None:
        """Marks the end of the launches so far, and lets go of those that have run.

        Past `max_bytes` it waits for the oldest. The newest always stays, so that the
        device has work while the host waits.
        """
        done = torch_npu.npu.Event()
        done.record()
        size = sum(tensor.nbytes for tensor in self._unfenced)
        self._batches.append(_Batch(done, self._unfenced, size))
        self._unfenced = []
        self.num_bytes += size
        while len(self._batches) > 1:
            oldest = self._batches[0].done
            if self.num_bytes > self.max_bytes:
                oldest.synchronize()
            elif not oldest.query():
                break
            self.num_bytes -= self._batches.popleft().num_bytes


IN_FLIGHT = InFlight()
