"""The GGUF types that store one small integer for each weight.

They differ in where the bits lie, so each reader only gathers them into `Factors`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from platform_plugins.kernels.quantized.fields import (
    bit_fields,
    half_at,
    read_as,
    scale_groups,
    table,
)
from platform_plugins.kernels.quantized.weight import Encoding

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
_POWERS_OF_TWO = tuple(2.0 ** (exponent - 127) for exponent in range(255))


@dataclass(frozen=True)
class Factors:
    """weight = (code - zero) * scale * step + offset * offset_step

    Each tensor has a row for each block. Steps divide a block into equal parts.
    """

    codes: torch.Tensor
    """uint8, one for each weight"""
    scale: torch.Tensor
    zero: int = 0
    offset: torch.Tensor | None = None
    steps: torch.Tensor | None = None
    offset_steps: torch.Tensor | None = None
    levels: tuple[float, ...] | None = None
    """What each code stands for, where they are not evenly spaced."""

    def multiply(self) -> torch.Tensor:
        if self.levels is None:
            values = self.codes.float() - self.zero
        else:
            values = table(self.levels, self.codes.device)[self.codes.int()]
        values = scale_groups(values, _stepped(self.scale, self.steps))
        if self.offset is None:
            return values
        offsets = _stepped(self.offset, self.offset_steps).unsqueeze(-1)
        return (values.unflatten(-1, (offsets.shape[1], -1)) + offsets).flatten(-2)


def _stepped(base: torch.Tensor, steps: torch.Tensor | None) -> torch.Tensor:
    return base.float() if steps is None else base.float() * steps


def _q4_0(b: torch.Tensor) -> Factors:
    return Factors(bit_fields(b[:, 2:], 4, 16), half_at(b, 0), zero=8)


def _q4_1(b: torch.Tensor) -> Factors:
    return Factors(bit_fields(b[:, 4:], 4, 16), half_at(b, 0), offset=half_at(b, 2))


def _five_bits(b: torch.Tensor) -> torch.Tensor:
    return bit_fields(b[:, -16:], 4, 16) | bit_fields(b[:, -20:-16], 1) << 4


def _q5_0(b: torch.Tensor) -> Factors:
    return Factors(_five_bits(b), half_at(b, 0), zero=16)


def _q5_1(b: torch.Tensor) -> Factors:
    return Factors(_five_bits(b), half_at(b, 0), offset=half_at(b, 2))


def _q8_0(b: torch.Tensor) -> Factors:
    return Factors(b[:, 2:] ^ 128, half_at(b, 0), zero=128)


def _q2_k(b: torch.Tensor) -> Factors:
    return Factors(
        bit_fields(b[:, 16:80], 2, 32),
        half_at(b, 80),
        offset=-half_at(b, 82),
        steps=b[:, :16] & 15,
        offset_steps=b[:, :16] >> 4,
    )


def _q3_k(b: torch.Tensor) -> Factors:
    codes = bit_fields(b[:, 32:96], 2, 32) | bit_fields(b[:, :32], 1, 32) << 2
    steps = bit_fields(b[:, 96:104], 4, 8) | bit_fields(b[:, 104:108], 2, 4) << 4
    return Factors(codes, half_at(b, 108), zero=4, steps=steps.to(torch.int8) - 32)


def _with_six_bit_steps(b: torch.Tensor, codes: torch.Tensor) -> Factors:
    # Eight bytes hold the first four steps of each kind. Their spare top bits and four
    # more bytes hold the other four.
    first = b[:, 4:12]
    last = bit_fields(b[:, 12:16], 4, 4) | (first >> 6) << 4
    both = torch.cat([half.unflatten(1, (2, 4)) for half in (first & 63, last)], dim=2)
    return Factors(
        codes,
        half_at(b, 0),
        offset=-half_at(b, 2),
        steps=both[:, 0],
        offset_steps=both[:, 1],
    )


def _q4_k(b: torch.Tensor) -> Factors:
    return _with_six_bit_steps(b, bit_fields(b[:, 16:], 4, 32))


def _q5_k(b: torch.Tensor) -> Factors:
    codes = bit_fields(b[:, 48:], 4, 32) | bit_fields(b[:, 16:48], 1, 32) << 4
    return _with_six_bit_steps(b, codes)


def _q6_k(b: torch.Tensor) -> Factors:
    codes = bit_fields(b[:, :128], 4, 64) | bit_fields(b[:, 128:192], 2, 32) << 4
    steps = read_as(b[:, 192:208], torch.int8)  # a cast need not wrap on every device
    return Factors(codes, half_at(b, 208), zero=32, steps=steps)


def _iq4_nl(b: torch.Tensor) -> Factors:
    return Factors(bit_fields(b[:, 2:], 4, 16), half_at(b, 0), levels=IQ4_LEVELS)


def _iq4_xs(b: torch.Tensor) -> Factors:
    steps = bit_fields(b[:, 4:8], 4) | bit_fields(b[:, 2:4], 2) << 4
    return Factors(
        bit_fields(b[:, 8:], 4, 16),
        half_at(b, 0),
        steps=steps.to(torch.int8) - 32,
        levels=IQ4_LEVELS,
    )


def _tq1_0(b: torch.Tensor) -> Factors:
    # A byte is a fraction of 256, and the codes are its digits in base three.
    digits = [
        (b[:, start:stop].int() * 3 ** (place + 1) >> 8) % 3
        for start, stop, places in ((0, 32, 5), (32, 48, 5), (48, 52, 4))
        for place in range(places)
    ]
    return Factors(torch.cat(digits, dim=1).to(torch.uint8), half_at(b, 52), zero=1)


def _tq2_0(b: torch.Tensor) -> Factors:
    return Factors(bit_fields(b[:, :64], 2, 32), half_at(b, 64), zero=1)


def _mxfp4(b: torch.Tensor) -> Factors:
    scale = table((*_POWERS_OF_TWO, torch.nan), b.device)[b[:, :1].int()]
    return Factors(bit_fields(b[:, 1:], 4, 16), scale, levels=FP4_LEVELS)


SCALAR_TYPES: dict[Encoding, Callable[[torch.Tensor], Factors]] = {
    Encoding("Q4_0", 32, 18): _q4_0,
    Encoding("Q4_1", 32, 20): _q4_1,
    Encoding("Q5_0", 32, 22): _q5_0,
    Encoding("Q5_1", 32, 24): _q5_1,
    Encoding("Q8_0", 32, 34): _q8_0,
    Encoding("Q2_K", 256, 84): _q2_k,
    Encoding("Q3_K", 256, 110): _q3_k,
    Encoding("Q4_K", 256, 144): _q4_k,
    Encoding("Q5_K", 256, 176): _q5_k,
    Encoding("Q6_K", 256, 210): _q6_k,
    Encoding("IQ4_NL", 32, 18): _iq4_nl,
    Encoding("IQ4_XS", 256, 136): _iq4_xs,
    Encoding("TQ1_0", 256, 54): _tq1_0,
    Encoding("TQ2_0", 256, 66): _tq2_0,
    Encoding("MXFP4", 32, 17): _mxfp4,
}
"""Each reader takes uint8 [num_blocks, block_bytes]."""
