"""Shortcuts that read tensor values: free on the CPU, a stall on any other device.

Each has an answer for other devices that costs more work and gives the same result.
"""

from contextvars import ContextVar

from torch import Tensor

_HOST_DEVICE_TYPE = "cpu"

batch_is_greedy = ContextVar("batch_is_greedy", default=False)
"""From the host's own copy of the temperatures, so it holds on any device."""

batch_only_decodes = ContextVar("batch_only_decodes", default=False)
"""Each request is past its prompt, runs one token, and has room for the next."""


def on_host(tensor: Tensor) -> bool:
    return tensor.device.type == _HOST_DEVICE_TYPE


def upper_bound(sizes: Tensor, limit: int) -> int:
    """The largest of `sizes`, at most `limit`; `limit` itself off the host."""
    return min(int(sizes.max()), limit) if on_host(sizes) else limit


def known_all(flags: Tensor) -> bool:
    """Whether every flag is known to be set; never, off the host."""
    return on_host(flags) and bool(flags.all())


def covering(needed: Tensor) -> Tensor | slice:
    """An index that takes in every `needed` entry; all of them off the host."""
    if not on_host(needed) or needed.all():
        return slice(None)
    return needed.nonzero().squeeze(1)
