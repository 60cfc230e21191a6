"""The GGUF types in which an index picks four or eight weights from a code book."""

import functools
from collections.abc import Callable

import torch

from platform_plugins.kernels.quantized.fields import (
    bit_fields,
    half_at,
    read_as,
    scale_groups,
)
from platform_plugins.kernels.quantized.weight import Encoding


@functools.cache
def _code_book(name: str, device: torch.device) -> torch.Tensor:
    # Imported late because no other type needs the package.
    from gguf import quants

    quant = getattr(quants, name)
    quant.init_grid()
    return torch.tensor(quant.grid, device=device).reshape(quant.grid_shape)


def _entries(
    name: str, low: torch.Tensor, high: torch.Tensor | None = None
) -> torch.Tensor:
    index = low.int() if high is None else low.int() | high.int() << 8
    return _code_book(name, low.device)[index].flatten(1)


def _signed(values: torch.Tensor, sign_bytes: torch.Tensor) -> torch.Tensor:
    return torch.where(bit_fields(sign_bytes, 1).bool(), -values, values)


def _with_parity(signs: torch.Tensor) -> torch.Tensor:
    """Seven signs are stored. The eighth makes the number of negatives even."""
    parity = signs
    for shift in (4, 2, 1):
        parity = parity ^ parity >> shift
    return signs | parity << 7


def _signs_and_steps(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From words of four times seven signs, with a step in the top four bits."""
    words = read_as(data.flatten(1), torch.int32)
    signs = torch.stack([words >> shift & 127 for shift in (0, 7, 14, 21)], dim=-1)
    return _with_parity(signs.flatten(1).to(torch.uint8)), words >> 28 & 15


def _scaled(
    values: torch.Tensor, scale: torch.Tensor, steps: torch.Tensor, unit: float = 1.0
) -> torch.Tensor:
    """A stored step stands for an odd number of units."""
    return scale_groups(values, scale.float() * (2 * steps + 1) * unit)


def _iq2_xxs(b: torch.Tensor) -> torch.Tensor:
    parts = b[:, 2:].unflatten(1, (8, 8))
    signs, steps = _signs_and_steps(parts[..., 4:])
    values = _signed(_entries("IQ2_XXS", parts[..., :4]), signs)
    return _scaled(values, half_at(b, 0), steps, 1 / 8)


def _iq2_xs(b: torch.Tensor) -> torch.Tensor:
    low, high = b[:, 2:66:2], b[:, 3:66:2]
    values = _signed(_entries("IQ2_XS", low, high & 1), _with_parity(high >> 1))
    return _scaled(values, half_at(b, 0), bit_fields(b[:, 66:], 4), 1 / 8)


def _iq2_s(b: torch.Tensor) -> torch.Tensor:
    values = _entries("IQ2_S", b[:, 2:34], bit_fields(b[:, 66:74], 2))
    steps = bit_fields(b[:, 74:], 4)
    return _scaled(_signed(values, b[:, 34:66]), half_at(b, 0), steps, 1 / 8)


def _iq3_xxs(b: torch.Tensor) -> torch.Tensor:
    signs, steps = _signs_and_steps(b[:, 66:])
    values = _signed(_entries("IQ3_XXS", b[:, 2:66]), signs)
    return _scaled(values, half_at(b, 0), steps, 1 / 4)


def _iq3_s(b: torch.Tensor) -> torch.Tensor:
    values = _entries("IQ3_S", b[:, 2:66], bit_fields(b[:, 66:74], 1))
    steps = bit_fields(b[:, 106:], 4)
    return _scaled(_signed(values, b[:, 74:106]), half_at(b, 0), steps)


def _nudged(values: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    """Moves each equal part of a block up or down by an eighth."""
    parts = values.unflatten(1, (down.shape[1], -1))
    return (parts + (0.125 - 0.25 * down.float()).unsqueeze(-1)).flatten(1)


def _words(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Splits each 16 bits into four fields of three bits, and the top four."""
    words = read_as(data, torch.int16).int()
    fields = torch.stack([words >> shift & 7 for shift in (0, 3, 6, 9)], dim=-1)
    return fields.flatten(1), words >> 12 & 15


def _iq1_s(b: torch.Tensor) -> torch.Tensor:
    high, top = _words(b[:, 34:])
    values = _nudged(_entries("IQ1_S", b[:, 2:34], high), top >> 3)
    return _scaled(values, half_at(b, 0), top & 7)


def _iq1_m(b: torch.Tensor) -> torch.Tensor:
    high = bit_fields(b[:, 32:48], 4)
    values = _nudged(_entries("IQ1_M", b[:, :32], high & 7), high >> 3)
    steps, top = _words(b[:, 48:])
    scale = (top[:, 0::2] | top[:, 1::2] << 4).to(torch.uint8)
    return _scaled(values, half_at(scale, 0), steps)


CODE_BOOK_TYPES: dict[Encoding, Callable[[torch.Tensor], torch.Tensor]] = {
    Encoding("IQ1_S", 256, 50): _iq1_s,
    Encoding("IQ1_M", 256, 56): _iq1_m,
    Encoding("IQ2_XXS", 256, 66): _iq2_xxs,
    Encoding("IQ2_XS", 256, 74): _iq2_xs,
    Encoding("IQ2_S", 256, 82): _iq2_s,
    Encoding("IQ3_XXS", 256, 98): _iq3_xxs,
    Encoding("IQ3_S", 256, 110): _iq3_s,
}
"""Each takes uint8 [num_blocks, block_bytes] to float32 [num_blocks, 256]."""
