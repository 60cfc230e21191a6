"""Small host values, sent to the device without waiting for it."""

from collections.abc import Sequence
from typing import Any

import torch


def upload(values: Sequence[Any], device: torch.device) -> torch.Tensor:
    # From memory that is not pinned, even a non-blocking copy waits.
    pinned = device.type != "cpu"
    on_host = torch.tensor(values, device="cpu", pin_memory=pinned)
    return on_host.to(device, non_blocking=True)
