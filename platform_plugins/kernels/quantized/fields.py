"""Reads numbers out of blocks of bytes, with operations that every device has."""

import functools

import torch


def bit_fields(data: torch.Tensor, width: int, run: int = 1) -> torch.Tensor:
    """Splits bytes along the last axis into fields of 1, 2 or 4 bits, lowest first.

    Each `run` of bytes gives all its lowest fields before any of the next ones.
    """
    runs = data.contiguous().unflatten(-1, (-1, run))
    mask = (1 << width) - 1
    fields = [(runs >> shift) & mask for shift in range(0, 8, width)]
    return torch.stack(fields, dim=-2).flatten(-3)


def read_as(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Copied because a field can start at an address that its type does not allow.
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def half_at(blocks: torch.Tensor, offset: int) -> torch.Tensor:
    return read_as(blocks[:, offset : offset + 2], torch.float16)


def scale_groups(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Multiplies equal parts of the last axis by one scale each."""
    groups = values.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales.unsqueeze(-1)).flatten(-2)


@functools.cache
def table(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """Cached because a graph cannot capture a copy from the host."""
    return torch.tensor(values, dtype=torch.float32, device=device)
