"""The functions of panels.c."""

import ctypes
import functools
from pathlib import Path

from cpu_plugin.native.compiler import built, why_not
from cpu_plugin.replay.tape import taped


class Library:
    def __init__(self, capability: str | None = None) -> None:
        library = ctypes.CDLL(
            str(built(Path(__file__).with_name("panels.c"), capability))
        )
        pointer, count, small = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
        self.lanes = ctypes.c_int32.in_dll(library, "lanes").value
        library.multiply.argtypes = [*[pointer] * 7, count, count, *[small] * 4]
        library.look_up.argtypes = [*[pointer] * 5, count]
        self.multiply_as, self.look_up = taped(library.multiply), taped(library.look_up)


@functools.cache
def load() -> Library:
    return Library()


@functools.cache
def why_unavailable() -> str | None:
    return why_not(load)
