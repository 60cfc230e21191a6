"""Repacks a weight into the one layout that panels.c reads, losing nothing.

A row becomes two strings of 32-bit words: its codes end to end, lowest bits first, and
a header with its scales. A panel interleaves the words of as many rows as a vector has
lanes. Every encoding is then a few numbers in a `Layout`, with no C of its own.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from platform_plugins.kernels.quantized.scalar_types import SCALAR_TYPES
from platform_plugins.kernels.quantized.weight import INT4, INT8, PackedWeight

# TQ1_0 is left out: two bits for each of its codes would make it 1.22 times as large.
CODE_BITS = {
    name: bits
    for bits, names in {
        2: ("Q2_K", "TQ2_0"),
        3: ("Q3_K",),
        4: ("int4", "Q4_0", "Q4_1", "Q4_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
        5: ("Q5_0", "Q5_1", "Q5_K"),
        6: ("Q6_K",),
        8: ("int8", "Q8_0"),
    }.items()
    for name in names
}
SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
COLUMN_MULTIPLE = 32
GROUP_MULTIPLE = 16

_FIELDS = ("scales", "offsets", "zeros", "steps", "offset_steps")
_SLICE_WEIGHTS = 1 << 21


@dataclass(frozen=True)
class Panels:
    layout: torch.Tensor
    """The `Layout` of panels.c, as int32"""
    codes: torch.Tensor
    """int32 [num_experts or 1, num_panels, words, lanes], and so are the headers"""
    headers: torch.Tensor


@dataclass(frozen=True)
class _Rows:
    """Some rows, taken apart. Each tensor is [num_rows, ...]."""

    codes: torch.Tensor
    fields: dict[str, torch.Tensor]
    zero: int
    step_bits: int = 8
    levels: tuple[float, ...] | None = None


def pack(weight: PackedWeight, lanes: int) -> Panels:
    experts = [weight]
    if weight.num_experts is not None:
        experts = [weight.expert(index) for index in range(weight.num_experts)]
    sample = _take_apart(experts[0].rows(slice(1)))
    num_panels = -(-weight.out_features // lanes)
    codes, headers = (
        words.new_empty(len(experts), num_panels, words.shape[1], lanes)
        for words in _words(sample)
    )
    # In slices, because unpacked codes are several times the size of the weight.
    step = max(1, _SLICE_WEIGHTS // (lanes * weight.in_features))
    for index, expert in enumerate(experts):
        for start in range(0, num_panels, step):
            rows = _take_apart(
                expert.rows(slice(start * lanes, (start + step) * lanes))
            )
            for panels, words in zip((codes, headers), _words(rows), strict=True):
                whole = F.pad(words, (0, 0, 0, -len(words) % lanes))
                panels[index, start : start + step] = whole.unflatten(0, (-1, lanes)).mT
    return Panels(_layout(weight, sample), codes, headers)


def _take_apart(weight: PackedWeight) -> _Rows:
    encoding = weight.encoding
    bits = CODE_BITS[encoding.name]
    if encoding in (INT4, INT8):
        assert weight.scales is not None
        if weight.zeros is None:
            return _Rows(weight.data, {"scales": weight.scales}, zero=1 << (bits - 1))
        return _Rows(weight.data, {"scales": weight.scales, "zeros": weight.zeros}, 0)

    factors = SCALAR_TYPES[encoding](weight.data.reshape(-1, encoding.block_bytes))
    fields = {
        # Powers of two, which bfloat16 holds exactly.
        "scales": factors.scale.bfloat16()
        if encoding.name == "MXFP4"
        else factors.scale,
        "offsets": factors.offset,
        "steps": factors.steps,
        "offset_steps": factors.offset_steps,
    }
    num_rows = weight.out_features
    return _Rows(
        _squeeze(factors.codes.reshape(num_rows, -1), bits),
        {name: f.reshape(num_rows, -1) for name, f in fields.items() if f is not None},
        factors.zero,
        # A byte for each step would make Q2_K 1.19 times as large.
        step_bits=4 if encoding.name == "Q2_K" else 8,
        levels=factors.levels,
    )


def _squeeze(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Lays the low bits of each byte end to end, eight bytes at a time."""
    if bits == 8:
        return values
    eights = values.contiguous().view(torch.int64)
    for count in (1, 2, 4):
        half = 8 * count
        low = sum(((1 << half) - 1) << start for start in range(0, 64, 2 * half))
        eights = eights & low | (eights >> half & low) << count * bits
    return eights.unsqueeze(-1).view(torch.uint8)[..., :bits].flatten(1)


def _field_bits(rows: _Rows, name: str) -> int:
    return rows.step_bits if "steps" in name else 8 * rows.fields[name].element_size()


def _field_words(rows: _Rows, name: str) -> torch.Tensor:
    values = rows.fields[name]
    data = values.flatten().contiguous().view(torch.uint8).view(len(values), -1)
    if values.dtype == torch.int8:
        data = data ^ 128
    return _as_words(_squeeze(data, min(8, _field_bits(rows, name))))


def _as_words(data: torch.Tensor) -> torch.Tensor:
    padded = data.new_zeros(len(data), -(-data.shape[1] // 4) * 4)
    padded[:, : data.shape[1]] = data
    return padded.view(torch.int32)


def _words(rows: _Rows) -> tuple[torch.Tensor, torch.Tensor]:
    fields = [_field_words(rows, name) for name in _FIELDS if name in rows.fields]
    return _as_words(rows.codes), torch.cat(fields, dim=1)


def _layout(weight: PackedWeight, rows: _Rows) -> torch.Tensor:
    places, header_words = [], 0
    for name in _FIELDS:
        present = name in rows.fields
        places += [header_words, _field_bits(rows, name) if present else 0]
        header_words += _field_words(rows, name).shape[1] if present else 0
    scales = rows.fields["scales"]
    finest = rows.fields.get("steps", scales)
    numbers = {
        "out_features": weight.out_features,
        "in_features": weight.in_features,
        "code_bits": CODE_BITS[weight.encoding.name],
        "has_levels": rows.levels is not None,
        "header_words": header_words,
        "group_size": weight.in_features // finest.shape[1],
        "log2_block_groups": (finest.shape[1] // scales.shape[1]).bit_length() - 1,
        "zero": rows.zero,
        "step_zero": 128 if finest.dtype == torch.int8 else 0,
        "scale_is_half": scales.dtype == torch.float16,
    }
    integers = torch.tensor([*numbers.values(), *places], dtype=torch.int32)
    levels = torch.tensor(rows.levels or [0] * 16, dtype=torch.float32)
    return torch.cat([integers, levels.view(torch.int32)])
