"""The functions of the C files beside this one."""

import functools
from collections.abc import Callable
from ctypes import CDLL, c_float, c_int, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

from cpu_plugin.native.compiler import built, why_not
from cpu_plugin.replay.tape import taped


class Library:
    def __init__(self, capability: str | None = None) -> None:
        self._capability = capability
        names = "attention.c", "gated_delta.c", "layers.c", "row_scan.c"
        attention, gated_delta, layers, row_scan = map(self._open, names)
        self.tile_rows = c_int32.in_dll(attention, "tile_rows").value
        heads = (c_void_p, c_int64)
        self.write_cache = _void(attention.write_cache, c_void_p, *heads * 2, c_void_p)
        self.attend = _void(
            attention.attend, c_void_p, *heads * 2, c_void_p, c_float, c_int
        )
        gated_delta.gated_delta.argtypes = (c_void_p, c_float, c_int)
        self.gated_delta = gated_delta.gated_delta
        rows = (c_int64, c_int64, c_int, c_int)
        self.rms_norm = _void(layers.rms_norm, *[c_void_p] * 5, *rows, c_float, c_int)
        self.swiglu = _void(layers.swiglu, c_void_p, c_void_p, *rows)
        self.scan_rows = _void(
            row_scan.scan_rows, *[c_void_p] * 3, *[c_int64] * 4, *[c_int] * 6
        )
        self.rotate = _void(
            layers.rotate, *[c_void_p] * 4, *[c_int64] * 6, *[c_int] * 3
        )

    @functools.cached_property
    def apply_adapters(self) -> Callable[..., Any]:
        """Compiled only for a server that has LoRA."""
        function = self._open("lora.c").apply_adapters
        function.argtypes = (*[c_void_p] * 5, c_float, c_int, c_int)
        return taped(function)

    def _open(self, name: str) -> CDLL:
        return CDLL(str(built(Path(__file__).with_name(name), self._capability)))


def _void(function: Any, *argument_types: type) -> Callable[..., None]:
    function.argtypes, function.restype = argument_types, None
    return taped(function)


@functools.cache
def load() -> Library:
    return Library()


@functools.cache
def why_unavailable() -> str | None:
    return why_not(load)
