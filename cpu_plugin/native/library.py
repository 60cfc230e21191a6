"""The functions of the C files beside this one."""

import functools
from ctypes import CDLL, c_float, c_int, c_int32, c_int64, c_void_p
from pathlib import Path

from cpu_plugin.native.compiler import built, why_not


class Library:
    def __init__(self, capability: str | None = None) -> None:
        attention, layers, row_scan = (
            CDLL(str(built(Path(__file__).with_name(name), capability)))
            for name in ("attention.c", "layers.c", "row_scan.c")
        )
        self.tile_rows = c_int32.in_dll(attention, "tile_rows").value
        heads = (c_void_p, c_int64)
        self.write_cache = attention.write_cache
        self.write_cache.argtypes = [c_void_p, *heads * 2, c_void_p]
        self.attend = attention.attend
        self.attend.argtypes = [c_void_p, *heads * 2, c_void_p, c_float, c_int]
        self.rms_norm = layers.rms_norm
        self.rms_norm.argtypes = [
            *[c_void_p] * 5,
            c_int64,
            c_int64,
            c_int,
            c_int,
            c_float,
            c_int,
        ]
        self.swiglu = layers.swiglu
        self.swiglu.argtypes = [c_void_p, c_void_p, c_int64, c_int64, c_int, c_int]
        self.scan_rows = row_scan.scan_rows
        self.scan_rows.argtypes = [c_void_p, c_void_p, *[c_int64] * 3, *[c_int] * 3]
        self.rotate = layers.rotate
        self.rotate.argtypes = [*[c_void_p] * 4, *[c_int64] * 6, *[c_int] * 3]


@functools.cache
def load() -> Library:
    return Library()


@functools.cache
def why_unavailable() -> str | None:
    return why_not(load)
