"""The one layout that the Triton kernels read, whatever the checkpoint's encoding.

    weight[n, k] = (integer[n, k] - zero) * scale + offset

A matrix is int32 words in up to four planes, one after another. Rows of the matrix lie
side by side in each, so a tile of any shape is a few long runs of memory. Everything is
a word because Triton prefetches no load narrower than that.

low, high   [K / span, N, 4]: the integers' low and high bits; span = 128 / bits. Field
            i in half e of word c is column 8 * i + 2 * c + e of the span. One mask then
            frees the two neighbours that a thread hands to the matrix unit together.
scales      [groups / fields in a word, N]: a scale, and in the word's upper half any
            offset or zero point.
details     Likewise: the small integers by which a K type multiplies the scale and
            offset of its 256 weights, NVFP4's float8 factors, or the zero point of a
            float32 scale.
"""

from dataclasses import dataclass

import torch

SUPER_BLOCK = 256
WHOLE_ROW = 2**30


@dataclass(frozen=True)
class Layout:
    low_bits: int
    """0 for a plain matrix [N, K] of floats."""
    high_bits: int = 0
    group_size: int = 32
    """A power of two."""
    zero: int = 0
    has_zeros: bool = False
    has_offsets: bool = False
    multiplier_bits: int = 0
    """Where there are no offsets they can be negative, and are stored plus 128."""
    scale_bits: int = 16
    scales_are_bfloat16: bool = False
    has_codebook: bool = False
    """The integers index IQ4_NL's sixteen levels."""
    exponent_bits: int = 0
    """If any, the integers are the bits of floats, and so are the multipliers."""

    @property
    def is_nibbles(self) -> bool:
        is_more = self.high_bits or self.has_codebook or self.exponent_bits
        return self.low_bits == 4 and not is_more

    @property
    def scale_group(self) -> int:
        if not self.multiplier_bits:
            return self.group_size
        return WHOLE_ROW if self.exponent_bits else SUPER_BLOCK

    @property
    def scale_field_bits(self) -> int:
        """Scales of large groups get a word each, so that no tile takes half of one."""
        shares = not (self.has_zeros or self.has_offsets) and self.scale_group <= 32
        return self.scale_bits if shares else 32

    @property
    def detail_bits(self) -> int:
        if self.has_zeros and self.scale_bits == 32:
            return 8 if self.group_size <= 32 else 32
        return self.multiplier_bits * (1 + self.has_offsets)

    @property
    def min_columns(self) -> int:
        """The narrowest tile that takes whole words."""
        spans = [64, 128 // (self.high_bits or self.low_bits or 8)]
        if 0 < self.detail_bits < 32:
            spans.append(self.group_size * 32 // self.detail_bits)
        return max(spans)


PLAIN = Layout(0)


@dataclass(frozen=True)
class Parts:
    """Some rows of a weight, as integers that hold each field's bits."""

    integers: torch.Tensor
    scales: torch.Tensor
    details: torch.Tensor | None = None


def pack(parts: Parts, layout: Layout) -> list[torch.Tensor]:
    """The planes of those rows, each [steps along K, rows, 4 or 1]."""
    low_mask = 2**layout.low_bits - 1
    planes = [_integer_plane(parts.integers & low_mask, layout.low_bits)]
    if layout.high_bits:
        high = parts.integers >> layout.low_bits
        planes.append(_integer_plane(high, layout.high_bits))
    planes.append(_field_plane(parts.scales, layout.scale_field_bits))
    if parts.details is not None:
        planes.append(_field_plane(parts.details, layout.detail_bits))
    return planes


def _integer_plane(integers: torch.Tensor, bits: int) -> torch.Tensor:
    spans = _in_runs(integers, 128 // bits).unflatten(-1, (-1, 4, 2))
    return _words(spans.permute(1, 0, 3, 4, 2).flatten(-2), bits)


def _field_plane(fields: torch.Tensor, bits: int) -> torch.Tensor:
    return _words(_in_runs(fields, 32 // bits), bits).T[..., None]


def _in_runs(values: torch.Tensor, length: int) -> torch.Tensor:
    padded = torch.nn.functional.pad(values, (0, -values.shape[-1] % length))
    return padded.unflatten(-1, (-1, length))


def _words(fields: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 32:
        return fields[..., 0].int()
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=fields.device)
    return ((fields.int() & 2**bits - 1) << shifts).sum(-1, dtype=torch.int32)
