"""The functions of panels.c, which is compiled for each format of weights."""

import ctypes
from functools import cache, partial
from pathlib import Path
from timeit import timeit

import torch

from cpu_plugin.native.compiler import built, why_not
from cpu_plugin.replay.tape import taped

_HERE = Path(__file__).parent


class Library:
    def __init__(self, format: str, capability: str | None = None) -> None:
        capability = capability or torch.backends.cpu.get_cpu_capability()
        path = built(
            _HERE / "panels.c",
            capability,
            FORMAT=format,
            FAST_SUBNORMALS=int(has_fast_subnormals(capability)),
        )
        library = ctypes.CDLL(str(path))
        pointer, count, small = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
        self.lanes = ctypes.c_int32.in_dll(library, "lanes").value
        library.multiply.argtypes = [*[pointer] * 7, count, count, *[small] * 4]
        library.look_up.argtypes = [*[pointer] * 5, count]
        self.multiply_as, self.look_up = taped(library.multiply), taped(library.look_up)


@cache
def has_fast_subnormals(capability: str) -> bool:
    """Some CPUs multiply them as fast as other floats, and some many times slower.
    No flag tells which. The answer changes lone.h's speed, and not its results."""
    if not capability.startswith("AVX"):
        return False
    library = ctypes.CDLL(str(built(_HERE / "subnormals.c", capability)))
    library.add_products.restype = ctypes.c_float
    normal, subnormal = (partial(library.add_products, bits) for bits in (1 << 23, 1))
    times = [(timeit(normal, number=1), timeit(subnormal, number=1)) for _ in range(20)]
    usual, needed = map(min, zip(*times, strict=True))
    # Zero, where this thread has been told to read subnormals so.
    return subnormal() > 0 and needed < 1.2 * usual


@cache
def load(format: str) -> Library:
    return Library(format)


@cache
def why_unavailable(format: str) -> str | None:
    return why_not(lambda: load(format))
