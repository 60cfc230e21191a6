"""The functions of panels.c."""

import ctypes
import functools
from pathlib import Path

import torch

from cpu_plugin.native.compiler import TYPES, BuildError, built, why_not
from cpu_plugin.replay.tape import taped

__all__ = ["BuildError", "Library", "build", "load", "why_unavailable"]


class Library:
    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        pointer, count, small = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
        self.lanes = ctypes.c_int32.in_dll(library, "lanes").value
        library.multiply.argtypes = [*[pointer] * 7, count, count, *[small] * 4]
        library.look_up.argtypes = [*[pointer] * 5, count]
        self.multiply_as, self.look_up = taped(library.multiply), taped(library.look_up)

    def multiply(
        self,
        layout: int,
        codes: int,
        headers: int,
        x: int,
        out: int,
        num_tokens: int,
        expert_ids: int | None,
        num_experts: int,
        num_threads: int,
    ) -> int:
        """`multiply_as`, all in float32 and with no bias."""
        pointers = (layout, codes, headers, x, None, out, expert_ids)
        types = [TYPES[torch.float32]] * 3
        return self.multiply_as(*pointers, num_tokens, num_experts, *types, num_threads)


@functools.cache
def load() -> Library:
    return build(torch.backends.cpu.get_cpu_capability())


@functools.cache
def why_unavailable() -> str | None:
    return why_not(load)


def build(capability: str) -> Library:
    return Library(built(Path(__file__).with_name("panels.c"), capability))
