"""Joins a tape's neighbouring C calls into one call of runs.c."""

import struct
from collections.abc import Callable, Iterable, Iterator
from ctypes import CDLL, c_char_p, c_float, c_int, c_int64, c_void_p, cast
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from cpu_plugin.native.compiler import TYPES, built, why_not
from platform_plugins.log import get_logger

logger = get_logger(__name__)

_MAX_INTEGERS = 14  # as in runs.c
_CALL = struct.Struct(f"=qqf4x{_MAX_INTEGERS}q")

Call = Callable[[], object]


@dataclass(frozen=True)
class CCall:
    function: Any
    """It takes pointers, integers and at most one float."""
    arguments: tuple[Any, ...]

    def __call__(self) -> object:
        return self.function(*self.arguments)

    def packed(self) -> bytes:
        typed = list(zip(self.function.argtypes, self.arguments, strict=True))
        (real,) = [value for kind, value in typed if kind is c_float] or [0.0]
        integers = [value or 0 for kind, value in typed if kind is not c_float]
        integers += [0] * (_MAX_INTEGERS - len(integers))
        address = cast(self.function, c_void_p).value
        return _CALL.pack(address, self.function.restype is not None, real, *integers)


def joined(calls: Iterable[Call]) -> Iterator[Call]:
    for is_c, group in groupby(calls, lambda call: isinstance(call, CCall)):
        run: list[Any] = list(group)
        if is_c and (library := _library()):
            yield partial(library.run, b"".join(c.packed() for c in run), len(run))
        else:
            yield from run


def addition(a: object, b: object, out: torch.Tensor) -> CCall | None:
    """None unless all three are laid out alike. The caller keeps them alive."""
    tensors = [x for x in (a, b, out) if torch.is_tensor(x) and x.is_contiguous()]
    are_alike = all((x.shape, x.dtype) == (out.shape, out.dtype) for x in tensors)
    if len(tensors) < 3 or not are_alike or out.dtype not in TYPES:
        return None
    arguments = (*(x.data_ptr() for x in tensors), out.numel(), TYPES[out.dtype])
    return CCall(library.add, arguments) if (library := _library()) else None


@cache
def _library() -> CDLL | None:
    if why := why_not(_load):
        logger.info("Replay makes each call from Python, since its C part %s.", why)
        return None
    return _load()


@cache
def _load() -> CDLL:
    library = CDLL(str(built(Path(__file__).with_name("runs.c"))))
    library.run.argtypes = c_char_p, c_int64
    library.add.argtypes, library.add.restype = (*[c_void_p] * 3, c_int64, c_int), None
    return library
