"""Holds each plain operator to `operators.tsv`, and counts what is slow on the card.

The file that a rule comes from is in CANN's operators or in torch-npu.
"""

import csv
import ctypes
import json
import math
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support.npu import counts, shapes
from tests.support.npu.memory import variable

with Path(__file__).with_name("operators.tsv").open() as _file:
    _rows = csv.DictReader((row for row in _file if row[0] != "#"), delimiter="\t")
    TABLE = {
        row.pop("operator"): {k: v.split() for k, v in row.items()} for row in _rows
    }

_DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "i8": torch.int8,
    "u8": torch.uint8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "u64": torch.uint64,
    "bool": torch.bool,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_TORCH_NAMES = [
    "Half",
    "BFloat16",
    "Float",
    "Char",
    "Byte",
    "Short",
    "Int",
    "Long",
    "UInt64",
    "Bool",
]
_BY_TORCH_NAME = dict(zip(_TORCH_NAMES, _DTYPES.values(), strict=True))
# Arguments that do not decide which kernel runs.
_NOT_DATA = {"index", "indices", "mask", "condition", "repeats"}
_BY_RESULT = {"cumsum", "arange", "fill", "zero", "eye", "normal", "uniform", "random"}
# cast.cpp
_SLOW_CASTS = {("u8", "bool"), ("i16", "bool"), ("bool", "i16"), ("i16", "bf16")}


is_capturing = False
"""Whether an ACL graph is, which cannot hold a wait for the device."""


class Refused(RuntimeError):
    """The call is outside what the vendor supports."""


class Operand(NamedTuple):
    argument: str
    dtype: str
    shape: list
    contiguous: bool
    place: str
    """"npu", "pinned" or "host"."""
    written: bool
    address: int
    strides: list

    @property
    def itemsize(self):
        return _DTYPES[self.dtype].itemsize

    @property
    def size(self):
        return math.prod(self.shape)


def inspect_call(name, scalars, operands):
    if name == "wait":
        return _count_wait("a synchronization", True)
    if name == "copy":
        return _copy(*operands, **scalars)
    data = [x for x in operands if x.argument not in _NOT_DATA]
    inputs = [x for x in data if x.argument == "self" or not x.written]
    results = [x for x in data if x.written]
    if inputs and results and inputs[0].address == results[0].address:
        name = name.removesuffix("_") + "_"
    if name not in TABLE:
        name = name.removesuffix("_")
    if (row := TABLE.get(name)) is None:
        raise Refused(f"{name} is not in operators.tsv")
    base, indexes = name.strip("_"), "copies-strided" in row["effect"]
    keys = results if base in _BY_RESULT else inputs[:1] if indexes else inputs
    dtype = _common_dtype(keys or results)
    is_slow = dtype in row["ai_cpu"]
    if not is_slow and dtype not in row["ai_core"]:
        raise Refused(f"{name} does not take {dtype}")

    counts.update(("operators", f"plain: {base}"))
    _count_wait(name, "waits" in row["effect"])
    size = max(x.size for x in operands)
    if indexes:
        is_slow |= _index(name, row, inputs[0], operands, scalars)
        if "by-shape" in row["effect"] and not is_slow:
            is_slow = not shapes.runs_on_ai_core(base, inputs[0], operands, scalars)
        size = max(
            (x.size for x in operands if x.address != inputs[0].address), default=0
        )
    elif base == "rshift" and len(inputs) == 2:  # __Rshift__KernelNpuOpApi.cpp
        if torch.broadcast_shapes(*(x.shape for x in inputs)) != tuple(inputs[0].shape):
            raise Refused(">> does not broadcast its left side")
    elif base in ("max", "min") and "dim" in scalars and dtype == "i32":
        raise Refused(
            f"{name} along a dimension does not take i32"
        )  # aclnn_max_dim.cpp
    if is_slow:
        counts["aicpu elements"] += size
        counts[f"aicpu: {name} {dtype}"] += size


def _count_wait(name, waits):
    counts["waits"] += waits
    if waits and is_capturing:
        raise Refused(f"error 107027: {name} waits for a stream that is being captured")


def _common_dtype(operands):
    shaped = [x for x in operands if x.shape] or operands
    known = [_DTYPES.get(x.dtype) for x in shaped]
    return _NAMES[reduce(torch.promote_types, known)] if all(known) else shaped[0].dtype


def _index(name, row, target, operands, scalars):
    """Returns whether the indices send it to the AICPU."""
    indices = [x for x in operands if x.argument == "indices"]
    given = [x for x in indices if x.dtype != "none"]
    # AdvancedIndex.cpp
    _count_wait(name, any(x.dtype == "bool" or x.place != "npu" for x in given))
    copies = "copies" in row["effect"] or not target.contiguous
    if name.startswith(("index_copy", "scatter", "gather")):  # which transpose it
        natural = 0 if name.startswith("index_copy") else len(target.shape) - 1
        copies |= scalars["dim"] % len(target.shape) != natural
    # aclnn_index.cpp and aclnn_index_put_impl.cpp
    copies |= bool(indices) and indices[0] not in given
    copies |= bool(scalars.get("accumulate")) and target.dtype in ("f16", "bf16")
    if copies:
        counts["largest copy"] = max(counts["largest copy"], target.size)
    places = [i for i, x in enumerate(indices) if x in given]
    is_adjacent = not places or places[-1] - places[0] < len(places)
    return len({tuple(x.shape) for x in given}) > 1 or not is_adjacent


def _copy(target, source, non_blocking):
    counts["operators"] += 1
    places = {target.place, source.place}
    if places != {"npu"}:
        # CopyKernelOpApi.cpp and CachingHostAllocator.cpp
        _count_wait("a copy", not (non_blocking and "pinned" in places))
        counts["host elements"] += source.size * (source.place == "npu")
    elif (cast := (source.dtype, target.dtype)) in _SLOW_CASTS or (
        "u64" in cast and source.dtype != target.dtype
    ):
        counts["aicpu elements"] += target.size
        counts[f"aicpu: cast {cast}"] += target.size
    elif not shapes.copies_on_ai_core(target):
        counts["aicpu elements"] += target.size
        counts[f"aicpu: copy {target.dtype}"] += target.size


_error = ctypes.create_string_buffer(1000)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _inspect(description):
    name, scalars, operands = json.loads(description)
    for operand in operands:
        operand[1] = _NAMES.get(_BY_TORCH_NAME.get(operand[1]), operand[1])
    try:
        inspect_call(name, scalars, [Operand(*operand) for operand in operands])
    except Exception as error:  # noqa: BLE001 - the device raises it
        _error.value = repr(error).encode()[:999]
        return ctypes.addressof(_error)


variable("inspect").value = ctypes.cast(_inspect, ctypes.c_void_p).value
