"""Repacks a weight into the one layout that panels.c reads, losing nothing.

A row becomes two strings of 32-bit words: its codes, in the order of `pair_at`, and
a header with its scales. A panel interleaves the words of as many rows as a vector has
lanes. Every encoding is then a few numbers in its `format`, with no C of its own.
"""

import statistics
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from cpu_plugin.quantized.rows import Rows, take_apart
from platform_plugins.kernels.quantized.weight import NVFP4, PackedWeight

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
COLUMN_MULTIPLE = 32
GROUP_MULTIPLE = 16

# As in panels.c.
_FIELDS = (
    "scales",
    "offsets",
    "zeros",
    "steps",
    "offset_steps",
    "picks_low",
    "picks_high",
)
_LEVELS, _BOOK, _FLOAT8, _FLOAT4, _PLAIN, _PAIRED = -1, -2, -3, -4, -5, -6
_FLOAT_KINDS = {
    "fp8": _FLOAT8,
    "nvfp4": _FLOAT4,
    "MXFP4": _FLOAT4,
    "F16": _PLAIN,
    "F32": _PLAIN,
    "BF16": _PAIRED,
}
# These interleave values instead of words, so that one load widens a column.
_NARROW_UNITS = {"fp8": torch.uint8, "F16": torch.int16}

_SLICE_WEIGHTS = 1 << 19


@dataclass(frozen=True)
class Panels:
    layout: torch.Tensor
    """The `Layout` of panels.c, as int32"""
    codes: torch.Tensor
    """int32 [num_experts or 1, num_panels, words, lanes], and so are the headers"""
    headers: torch.Tensor
    scale_spread: float
    """The largest scale over a typical one"""


def pack(weight: PackedWeight, lanes: int) -> Panels:
    experts = [weight]
    if weight.num_experts is not None:
        experts = [weight.expert(index) for index in range(weight.num_experts)]
    sample = _first_row(weight)
    num_panels = -(-weight.out_features // lanes)
    codes, headers = (
        words.new_empty(len(experts), num_panels, words.shape[1], lanes)
        for words in _words(sample)
    )
    unit = _NARROW_UNITS.get(weight.encoding.name)
    # In slices, because unpacked codes are several times the size of the weight.
    step = max(1, _SLICE_WEIGHTS // (lanes * weight.in_features))
    largest, medians = 0.0, []
    for index, expert in enumerate(experts):
        for start in range(0, num_panels, step):
            rows = take_apart(expert.rows(slice(start * lanes, (start + step) * lanes)))
            if len(scales := _scale_sizes(weight, rows)):
                largest = max(largest, scales.max().item())
                medians.append(scales.median().item())
            for panels, words in zip((codes, headers), _words(rows), strict=True):
                whole = F.pad(words, (0, 0, 0, -len(words) % lanes))
                target = panels[index, start : start + step]
                if panels is codes and unit:
                    whole = whole.view(unit)
                    target = target.view(unit).view(len(target), -1, lanes)
                target.copy_(whole.unflatten(0, (-1, lanes)).mT)
    spread = largest / statistics.median(medians) if medians else 1.0
    return Panels(_layout(weight, sample), codes, headers, spread)


def _scale_sizes(weight: PackedWeight, rows: Rows) -> torch.Tensor:
    """Without those of pruned or padded groups: zero, or in MXFP4 a subnormal."""
    if weight.encoding == NVFP4:  # its `scales` is the same for a whole row
        scales = rows.header["steps"].data.view(torch.float8_e4m3fn)
    else:
        scales = rows.header["scales"].data.view(rows.scale_dtype)
    sizes = scales.float().abs()
    return sizes[sizes >= torch.finfo(torch.float32).tiny]


def _as_words(data: torch.Tensor) -> torch.Tensor:
    padded = data.new_zeros(len(data), -(-data.shape[1] // 4) * 4)
    padded[:, : data.shape[1]] = data
    return padded.view(torch.int32) if data.numel() else padded.int()


def _words(rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
    fields = [
        _as_words(rows.header[name].data) for name in _FIELDS if name in rows.header
    ]
    return _as_words(rows.codes.data), torch.cat(fields, dim=1)


def format_of(weight: PackedWeight) -> str:
    """The initializer of `format` in panels.c."""
    rows = _first_row(weight)
    scales, picks = rows.header["scales"], rows.header.get("picks_low")
    size = _group_size(weight, rows)
    span = GROUP_MULTIPLE if size % COLUMN_MULTIPLE else COLUMN_MULTIPLE
    groups_in_block = weight.in_features // size // scales.count
    kind = _BOOK if picks else _LEVELS if rows.levels else rows.codes.bits
    numbers = {
        "kind": _FLOAT_KINDS.get(weight.encoding.name, kind),
        "code_bits": rows.codes.bits,
        "picks_per_word": 8 * picks.count // weight.in_features if picks else 0,
        "log2_block_groups": (groups_in_block - 1).bit_length(),
        "zero": rows.zero,
        "step_stride": rows.step_stride,
        "first_step": rows.first_step,
        "scale_is_half": rows.scale_dtype == torch.float16,
        "steps_are_float8": weight.encoding == NVFP4,
        "span": span,
        "group_is_span": size == span,
    } | {f"bits.{name}": field.bits for name, field in rows.header.items()}
    return ",".join(f".{name}={value:d}" for name, value in numbers.items())


def _first_row(weight: PackedWeight) -> Rows:
    matrix = weight if weight.num_experts is None else weight.expert(0)
    return take_apart(matrix.rows(slice(1)))


def _group_size(weight: PackedWeight, rows: Rows) -> int:
    return weight.in_features // rows.header.get("steps", rows.header["scales"]).count


def _layout(weight: PackedWeight, rows: Rows) -> torch.Tensor:
    first_words, header_words = [], 0
    for name in _FIELDS:
        first_words.append(header_words)
        if field := rows.header.get(name):
            header_words += _as_words(field.data).shape[1]
    sizes = weight.out_features, weight.in_features, header_words
    integers = torch.tensor(
        [*sizes, _group_size(weight, rows), *first_words], dtype=torch.int32
    )
    levels = torch.tensor(rows.levels or [0] * 16, dtype=torch.float32)
    book = torch.tensor(rows.book, dtype=torch.int32)
    return torch.cat([integers, levels.view(torch.int32), book])
