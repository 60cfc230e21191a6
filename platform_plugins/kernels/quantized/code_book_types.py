"""The GGUF types in which an index picks four or eight weights from a code book."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from platform_plugins.kernels.quantized.fields import (
    bit_fields,
    half_at,
    read_as,
    scale_groups,
)
from platform_plugins.kernels.quantized.weight import Encoding

_UNITS = {"IQ2_XXS": 1 / 8, "IQ2_XS": 1 / 8, "IQ2_S": 1 / 8, "IQ3_XXS": 1 / 4}


@functools.cache
def code_book(name: str, device: torch.device) -> torch.Tensor:
    """float32 [num_entries, 4 or 8]"""
    # Imported late because no other type needs the package.
    from gguf import quants

    quant = getattr(quants, name)
    quant.init_grid()
    book = torch.tensor(quant.grid, device=device).reshape(quant.grid_shape)
    if name.startswith("IQ1"):
        # A stored bit moves an entry up or down by an eighth. It joins the index.
        return torch.cat([book + 1 / 8, book - 1 / 8])
    return book * _UNITS.get(name, 1)


@dataclass(frozen=True)
class Picks:
    """weights = sign * book[low + 256 * high] * scale * (2 * step + 1)

    Each tensor has a row for each block, and all but the scale are uint8. Steps divide
    a block into equal parts.
    """

    scale: torch.Tensor
    steps: torch.Tensor
    low: torch.Tensor
    high: torch.Tensor | None = None
    signs: torch.Tensor | None = None
    """A bit for each weight, set where it is negative."""

    def multiply(self, book: torch.Tensor) -> torch.Tensor:
        index = self.low.int()
        if self.high is not None:
            index |= self.high.int() << 8
        values = book[index].flatten(1)
        if self.signs is not None:
            values = torch.where(bit_fields(self.signs, 1).bool(), -values, values)
        return scale_groups(values, self.scale.float() * (2 * self.steps + 1))


def _with_parity(signs: torch.Tensor) -> torch.Tensor:
    """Seven signs are stored. The eighth makes the number of negatives even."""
    parity = signs
    for shift in (4, 2, 1):
        parity = parity ^ parity >> shift
    return signs | parity << 7


def _split_words(data: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each word is four fields of 3 or 7 bits, and then four bits more."""
    words = read_as(data.flatten(1), torch.int16 if width == 3 else torch.int32).int()
    fields = [words >> place * width & (1 << width) - 1 for place in range(4)]
    top = words >> 4 * width & 15
    return torch.stack(fields, dim=-1).flatten(1).to(torch.uint8), top.to(torch.uint8)


def _iq1_s(b: torch.Tensor) -> Picks:
    high, top = _split_words(b[:, 34:], 3)
    high = high.unflatten(1, (-1, 4)) | (top & 8).unsqueeze(-1)
    return Picks(half_at(b, 0), top & 7, b[:, 2:34], high.flatten(1))


def _iq1_m(b: torch.Tensor) -> Picks:
    steps, top = _split_words(b[:, 48:], 3)
    scale = half_at(top[:, 0::2] | top[:, 1::2] << 4, 0)
    return Picks(scale, steps, b[:, :32], bit_fields(b[:, 32:48], 4))


def _iq2_xxs(b: torch.Tensor) -> Picks:
    parts = b[:, 2:].unflatten(1, (8, 8))
    signs, steps = _split_words(parts[..., 4:], 7)
    low = parts[..., :4].flatten(1)
    return Picks(half_at(b, 0), steps, low, signs=_with_parity(signs))


def _iq2_xs(b: torch.Tensor) -> Picks:
    steps, low, rest = bit_fields(b[:, 66:], 4), b[:, 2:66:2], b[:, 3:66:2]
    return Picks(half_at(b, 0), steps, low, rest & 1, _with_parity(rest >> 1))


def _iq2_s(b: torch.Tensor) -> Picks:
    steps, high = bit_fields(b[:, 74:], 4), bit_fields(b[:, 66:74], 2)
    return Picks(half_at(b, 0), steps, b[:, 2:34], high, b[:, 34:66])


def _iq3_xxs(b: torch.Tensor) -> Picks:
    signs, steps = _split_words(b[:, 66:], 7)
    return Picks(half_at(b, 0), steps, b[:, 2:66], signs=_with_parity(signs))


def _iq3_s(b: torch.Tensor) -> Picks:
    steps, high = bit_fields(b[:, 106:], 4), bit_fields(b[:, 66:74], 1)
    return Picks(half_at(b, 0), steps, b[:, 2:66], high, b[:, 74:106])


CODE_BOOK_TYPES: dict[Encoding, Callable[[torch.Tensor], Picks]] = {
    Encoding("IQ1_S", 256, 50): _iq1_s,
    Encoding("IQ1_M", 256, 56): _iq1_m,
    Encoding("IQ2_XXS", 256, 66): _iq2_xxs,
    Encoding("IQ2_XS", 256, 74): _iq2_xs,
    Encoding("IQ2_S", 256, 82): _iq2_s,
    Encoding("IQ3_XXS", 256, 98): _iq3_xxs,
    Encoding("IQ3_S", 256, 110): _iq3_s,
}
"""Each reader takes uint8 [num_blocks, block_bytes]."""
