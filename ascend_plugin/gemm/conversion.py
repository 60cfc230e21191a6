"""Turns other encodings into integers in groups of 32, which the matmuls read.

It runs once, on the host: the card has only its scalar cores for operations on bytes.
"""

from dataclasses import replace

import torch

from ascend_plugin.gemm.limits import GROUP_MULTIPLE, is_read
from platform_plugins.kernel_choice import log_choice
from platform_plugins.kernels.quantized.dequantize import dequantize
from platform_plugins.kernels.quantized.scalar_types import SCALAR_TYPES
from platform_plugins.kernels.quantized.weight import (
    INT4,
    INT8,
    PackedWeight,
    join_rows,
    stack_experts,
)

# Each group of 32 is integers of this many bits, times a scale, plus perhaps an offset.
# Other types are rounded to 8 bits: see docs/ascend.md for what else was measured.
_EXACT_BITS = dict.fromkeys(("Q4_0", "Q4_1", "Q4_K", "TQ1_0", "TQ2_0"), 4)
_EXACT_BITS |= dict.fromkeys(("Q5_0", "Q5_1", "Q5_K", "Q8_0", "IQ4_NL", "IQ4_XS"), 8)
_EXACT_BITS["MXFP4"] = 8
_PIECE = 1 << 22  # weights at a time
# Past this, a zero point would leave no digits for the integers.
_LARGEST_ZERO = 2048


def convert(weight: PackedWeight, dtype: torch.dtype) -> PackedWeight:
    """On the host. Scales and zero points are rounded to what `dtype` holds."""
    if weight.num_experts:
        experts = map(weight.expert, range(weight.num_experts))
        return stack_experts([convert(expert, dtype) for expert in experts])
    weight = weight.to(torch.device("cpu"))
    if is_read(weight):
        return weight
    change = _as_integers if weight.encoding.name in _EXACT_BITS else _rounded
    if change is _rounded:
        log_choice(
            f"{weight.encoding.name} weights in groups of {weight.group_size}",
            "8-bit integers in groups of 32",
            "no layout of the matmul's holds them exactly, so they are rounded once",
        )
    step = max(1, _PIECE // weight.in_features)
    starts = range(0, weight.out_features, step)
    with torch.device("cpu"):
        pieces = [change(weight.rows(slice(i, i + step)), dtype) for i in starts]
    return join_rows(pieces)[0]


def as_nibbles(weight: PackedWeight) -> PackedWeight:
    """8-bit integers as 4-bit ones that multiply two copies of the input."""
    assert weight.scales is not None
    zeros = (
        torch.full_like(weight.scales, 128) if weight.zeros is None else weight.zeros
    )
    codes = torch.cat((weight.data // 16, weight.data % 16), dim=-1)
    # Each half is centred, so that neither is much larger than their sum.
    low_zeros = zeros.float() - 128
    return PackedWeight(
        INT4,
        codes[..., 0::2] + codes[..., 1::2] * 16,
        torch.cat((weight.scales * 16, weight.scales), dim=-1),
        torch.cat((torch.full_like(low_zeros, 8), low_zeros), dim=-1),
    )


def _as_integers(weight: PackedWeight, dtype: torch.dtype) -> PackedWeight:
    encoding, rows = weight.encoding, weight.out_features
    bits = _EXACT_BITS[encoding.name]
    middle = 2 ** (bits - 1)
    factors = SCALAR_TYPES[encoding](weight.data.reshape(-1, encoding.block_bytes))

    def in_groups(**changes: object) -> torch.Tensor:
        changed = replace(factors, **changes)  # type: ignore[arg-type]
        return changed.multiply().view(rows, -1, GROUP_MULTIPLE)

    one, ones = torch.ones_like(factors.scale), torch.ones_like(factors.codes)
    integers = in_groups(scale=one, steps=None, offset=None)
    scales = in_groups(codes=ones, zero=0, levels=None, offset=None)[..., 0]
    if encoding.name == "MXFP4":  # its levels are halves
        integers, scales = integers * 2, scales / 2
    if factors.offset is None:
        return _packed(integers + middle, bits, scales.to(dtype), None)

    offsets = in_groups(scale=one * 0)[..., 0]
    # A group whose scale is next to nothing is its offset alone.
    is_flat = offsets.abs() >= _LARGEST_ZERO * scales.abs()
    integers = integers.masked_fill(is_flat[..., None], middle + 1)
    zeros = torch.where(is_flat, middle, -offsets / scales)
    scales = torch.where(is_flat, offsets, scales).to(dtype)
    # The matmul adds (middle - zero), so centre 5-bit codes to keep that small.
    shift = 0 if bits == 4 else middle - 16
    shifts = torch.where(is_flat, 0, shift)
    zeros = middle - (middle - zeros - shifts).to(dtype).float()
    return _packed(integers + shifts[..., None], bits, scales, zeros)


def _rounded(weight: PackedWeight, dtype: torch.dtype) -> PackedWeight:
    groups = dequantize(weight).unflatten(1, (-1, GROUP_MULTIPLE))
    # ggml's quantizers give a group's peak the lowest code, a power of two. With the
    # same choice here, the half of a group that holds its peak stays exact.
    peaks = groups.gather(-1, groups.abs().argmax(dim=-1, keepdim=True))[..., 0]
    scales = (peaks / -128).to(dtype)
    # A scale that is not finite stays so, whatever its integers.
    integers = (
        (groups / scales.float()[..., None]).nan_to_num().round().clamp(-128, 127)
    )
    return _packed(integers + 128, 8, scales, None)


def _packed(
    integers: torch.Tensor, bits: int, scales: torch.Tensor, zeros: torch.Tensor | None
) -> PackedWeight:
    codes = integers.flatten(1).to(torch.uint8)
    if bits == 8:
        return PackedWeight(INT8, codes, scales, zeros)
    return PackedWeight(INT4, codes[:, 0::2] + codes[:, 1::2] * 16, scales, zeros)
