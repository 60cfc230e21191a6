"""Turns packed weights into the layout that the vendor's matmuls read."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ascend_plugin.gemm.limits import BITS, MAX_SIDE
from platform_plugins.kernel_choice import log_choice
from platform_plugins.kernels.quantized.fields import bit_fields
from platform_plugins.kernels.quantized.weight import PackedWeight

INT4_PER_WORD = 8
_PANEL_ALIGNMENT = 256  # so that every panel starts at a well-aligned address


@dataclass(frozen=True)
class Panels:
    """weight[k, n] = (codes[k, n] + offsets[g, n]) * scales[g, n]

    Each tensor has a leading axis, with one entry for each expert, or for each of
    the equal panels into which a dense layer's outputs are cut. Padding has scale 0.
    """

    codes: torch.Tensor
    """int8 [in_features, width], or int32 [in_features, width / 8] with the signed
    code of output 8j + i in bits 4i to 4i + 3 of word j"""
    scales: torch.Tensor
    """[num_groups, width], in the activations' type"""
    offsets: torch.Tensor | None
    """Like `scales`."""


def repack(weight: PackedWeight, dtype: torch.dtype) -> Panels:
    """For int4 or int8 on the host."""
    width = _panel_width(weight.out_features)
    if weight.num_experts:
        parts = [weight.expert(index) for index in range(weight.num_experts)]
    else:
        starts = range(0, weight.out_features, width)
        parts = [weight.rows(slice(start, start + width)) for start in starts]
    bits, in_features = BITS[weight.encoding], weight.in_features
    new = weight.data.new_zeros
    if bits == 4:
        shape = (len(parts), in_features, width // INT4_PER_WORD)
        codes = new(shape, dtype=torch.int32)
    else:
        codes = new((len(parts), in_features, width), dtype=torch.int8)
    scales = new((len(parts), in_features // weight.group_size, width), dtype=dtype)
    # No vendor example calls the grouped matmul without offsets, so experts keep zeros.
    has_offsets = weight.zeros is not None or weight.num_experts
    offsets = torch.zeros_like(scales) if has_offsets else None

    for index, part in enumerate(parts):
        count = part.out_features
        unsigned = bit_fields(part.data, 4) if bits == 4 else part.data
        assert part.scales is not None
        codes[index] = pack(F.pad(unsigned.T, (0, width - count)), bits)
        scales[index, :, :count] = part.scales.T.to(dtype)
        if offsets is not None and part.zeros is not None:
            # The operators add: code - zero = (code - middle) + (middle - zero).
            offsets[index, :, :count] = 2 ** (bits - 1) - part.zeros.T.float()
    if weight.scales is not None and weight.scales.dtype != dtype:
        log_choice(
            f"{weight.encoding.name} scales stored in {weight.scales.dtype}",
            str(dtype),
            "the matmul takes them in the activations' type, so they are rounded to it",
        )
    return Panels(codes, scales, offsets)


def pack(unsigned: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [in_features, width] to `Panels.codes`, less the middle of their range.

    The vendor's npu_convert_weight_to_int4pack gives the same words, but by way of
    the host and from 32 bits for each weight.
    """
    signed = unsigned.contiguous() ^ 2 ** (bits - 1)
    if bits == 8:
        return signed.view(torch.int8)
    return (signed[:, 0::2] + signed[:, 1::2] * 16).contiguous().view(torch.int32)


def unpack(words: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    """The signed codes under `nibble_masks`, as float32. Shifts would be slow."""
    lowest_bits = (masks & -masks).float()
    codes = (words & masks).float() / lowest_bits
    return torch.where(codes >= 8, codes - 16, codes)


def nibble_masks() -> torch.Tensor:
    return (15 << torch.arange(0, 32, 4, device="cpu")).int()


def _panel_width(out_features: int) -> int:
    width = _ceil_div(out_features, INT4_PER_WORD) * INT4_PER_WORD
    if width <= MAX_SIDE:
        return width
    units = _ceil_div(out_features, _PANEL_ALIGNMENT)
    num_panels = _ceil_div(units, MAX_SIDE // _PANEL_ALIGNMENT)
    return _ceil_div(units, num_panels) * _PANEL_ALIGNMENT


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
