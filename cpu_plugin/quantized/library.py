"""The functions of panels.c, which is compiled for each format of weights."""

import ctypes
from functools import cache
from pathlib import Path

from cpu_plugin.native.compiler import built, why_not
from cpu_plugin.replay.tape import taped

_HERE = Path(__file__).parent


class Library:
    def __init__(self, format: str, capability: str | None = None) -> None:
        path = built(_HERE / "panels.c", capability, FORMAT=format)
        library = ctypes.CDLL(str(path))
        pointer, count, small = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
        self.lanes = ctypes.c_int32.in_dll(library, "lanes").value
        library.multiply.argtypes = [*[pointer] * 7, count, count, *[small] * 4]
        library.look_up.argtypes = [*[pointer] * 5, count]
        self.multiply_as, self.look_up = taped(library.multiply), taped(library.look_up)


@cache
def load(format: str) -> Library:
    return Library(format)


@cache
def why_unavailable(format: str) -> str | None:
    return why_not(lambda: load(format))
