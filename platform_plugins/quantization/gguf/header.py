"""Parses one file's header, trusting none of the sizes in it.

`gguf.GGUFReader` takes many seconds over a vocabulary, and both it and Transformers'
reader act on whatever count a damaged file claims.
"""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType

from platform_plugins.kernels.quantized.dequantize import ENCODINGS
from platform_plugins.kernels.quantized.weight import Encoding
from platform_plugins.quantization.errors import CheckpointError
from platform_plugins.quantization.gguf import nvfp4
from platform_plugins.quantization.gguf.metadata import Metadata
from platform_plugins.quantization.gguf.reference import MAGIC

# A vocabulary of 262,144 tokens with its merges is under a third of these two.
MAX_HEADER_BYTES = 64 << 20
MAX_ARRAY_VALUES = 4 << 20
MAX_ENTRIES = 1 << 16
_MAX_NAME_BYTES = 1 << 10

_ENCODINGS = ENCODINGS | {nvfp4.BLOCKS.name: nvfp4.BLOCKS}
_TYPES = {kind.value: kind for kind in GGMLQuantizationType if kind.name in _ENCODINGS}


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    path: Path
    offset: int
    """From the start of the file."""

    @property
    def encoding(self) -> Encoding:
        return _ENCODINGS[self.type.name]

    @property
    def nbytes(self) -> int:
        blocks = math.prod(self.shape) // self.encoding.block_weights
        return blocks * self.encoding.block_bytes


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: list[TensorInfo]
    digest: str
    """Of the header's bytes."""


def read_header(path: Path) -> Header:
    size = path.stat().st_size
    with path.open("rb") as file:
        reader = _Reader(file, size)
        num_tensors, num_fields = _read_counts(reader)
        metadata = Metadata(_read_fields(reader, num_fields))
        tensors = [_read_tensor(reader, index, path) for index in range(num_tensors)]

    alignment = metadata.integer("general.alignment", 32, low=8)
    if alignment.bit_count() != 1:
        raise metadata.refusal("general.alignment", "a power of two")
    start = reader.position + -reader.position % alignment
    tensors = [replace(tensor, offset=start + tensor.offset) for tensor in tensors]
    _check_placement(tensors, start, alignment, size)
    return Header(metadata, tensors, reader.hash.hexdigest())


class _Reader:
    """`what` names the thing being read, for the error."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._size = size
        self._values_left = MAX_ARRAY_VALUES
        self.position = 0
        self.hash = hashlib.sha256()

    def take(self, count: int, what: str) -> bytes:
        end = self.position + count
        if end > self._size:
            raise CheckpointError(
                f"{what} needs {count} bytes at offset {self.position}, but the file "
                f"has only {self._size}. It is truncated or damaged: download it again."
            )
        if end > MAX_HEADER_BYTES:
            raise CheckpointError(
                f"{what} claims {count} bytes at offset {self.position}; a whole "
                f"header can have at most {MAX_HEADER_BYTES}."
            )
        data = self._file.read(count)
        self.position = end
        self.hash.update(data)
        return data

    def integer(self, size: int, what: str) -> int:
        return int.from_bytes(self.take(size, what), "little")

    def count(self, size: int, what: str, most: int) -> int:
        count = self.integer(size, what)
        if count > most:
            raise CheckpointError(f"{what} is {count}; it can be at most {most}.")
        return count

    def name(self, what: str) -> str:
        length = self.count(8, f"the length of {what}", _MAX_NAME_BYTES)
        return self.take(length, what).decode(errors="replace")

    def value(self, key: str) -> Any:
        kind = self.integer(4, key)
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1, key)[0]
        kind = self.integer(4, key)
        count = self.count(8, f"the length of {key}", self._values_left)
        self._values_left -= count
        return self._values(kind, count, key)

    def _values(self, kind: int, count: int, key: str) -> list[Any]:
        if kind == GGUFValueType.STRING:
            # Some vocabularies have a few tokens that are not whole UTF-8.
            return [
                self.take(self.integer(8, key), key).decode(errors="replace")
                for _ in range(count)
            ]
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise CheckpointError(
                f"{key} has value type {kind}; it must be a number, a string or a "
                "flat array of either."
            )
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        data = self.take(count * dtype.itemsize, key)
        return np.frombuffer(data, dtype.newbyteorder("<")).tolist()


def _read_counts(reader: _Reader) -> tuple[int, int]:
    if (magic := reader.take(len(MAGIC), "the signature")) != MAGIC:
        hint = " It is a Git LFS pointer: run `git lfs pull`." * (magic == b"vers")
        raise CheckpointError(f"it starts with {magic!r}, not {MAGIC!r}.{hint}")
    if (version := reader.integer(4, "the version")) not in (2, 3):
        raise CheckpointError(
            f"its version is {version}; little-endian versions 2 and 3 work."
        )
    return (
        reader.count(8, "the number of tensors", MAX_ENTRIES),
        reader.count(8, "the number of metadata fields", MAX_ENTRIES),
    )


def _read_fields(reader: _Reader, count: int) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for index in range(count):
        key = reader.name(f"the name of field {index}")
        if key in fields:
            raise CheckpointError(f"the field {key!r} appears twice.")
        fields[key] = reader.value(key)
    return fields


def _read_tensor(reader: _Reader, index: int, path: Path) -> TensorInfo:
    """Its offset still counts from the start of the data."""
    name = reader.name(f"the name of tensor {index}")
    rank = reader.count(4, f"the number of dimensions of {name}", 4)
    shape = tuple(reversed([reader.integer(8, name) for _ in range(rank)]))
    number = reader.integer(4, name)
    kind = _TYPES.get(number)
    if kind is None:
        found = next((t.name for t in GGMLQuantizationType if t == number), number)
        known = ", ".join(t.name for t in _TYPES.values())
        raise CheckpointError(f"{name} has type {found}; these work: {known}.")
    block_weights = _ENCODINGS[kind.name].block_weights
    if not shape or not all(shape) or shape[-1] % block_weights:
        raise CheckpointError(
            f"{name} has shape {list(shape)}; it must hold something, in rows that "
            f"are a multiple of {kind.name}'s block of {block_weights}."
        )
    return TensorInfo(name, kind, shape, path, reader.integer(8, name))


def _check_placement(
    tensors: list[TensorInfo], start: int, alignment: int, size: int
) -> None:
    end = start
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if tensor.offset < end or tensor.offset % alignment:
            raise CheckpointError(
                f"{tensor.name} starts at byte {tensor.offset}; it must start at a "
                f"multiple of {alignment}, after the data that ends at byte {end}."
            )
        end = tensor.offset + tensor.nbytes
        if end > size:
            raise CheckpointError(
                f"{tensor.name}, of shape {list(tensor.shape)}, ends at byte {end}, "
                f"but the file has only {size}. It is truncated or damaged: download "
                "it again."
            )
