"""Compiles the Triton kernels that a function launches, for a chip that is not here."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from platform_plugins.hardware import Chip, find_chip
from platform_plugins.kernels.chips import assume_chip


@dataclass(frozen=True)
class Target:
    gpu: GPUTarget
    shared_kib: int
    """The most that one program may use."""
    matrix_instruction: str | None
    """A pattern for the assembly; None where Triton uses no matrix unit."""


TARGETS = {
    "sm_75": Target(GPUTarget("cuda", 75, 32), 64, None),
    "sm_80": Target(GPUTarget("cuda", 80, 32), 163, r"mma\.sync"),
    "sm_86": Target(GPUTarget("cuda", 86, 32), 99, r"mma\.sync"),
    "sm_89": Target(GPUTarget("cuda", 89, 32), 99, r"mma\.sync"),
    "sm_90": Target(GPUTarget("cuda", 90, 32), 227, r"wgmma|mma\.sync"),
    "sm_100": Target(GPUTarget("cuda", 100, 32), 227, r"tcgen05\.mma|mma\.sync"),
    "sm_120": Target(GPUTarget("cuda", 120, 32), 99, r"mma\.sync"),
    "gfx1030": Target(GPUTarget("hip", "gfx1030", 32), 64, None),
    "gfx1100": Target(GPUTarget("hip", "gfx1100", 32), 64, "v_wmma"),
    "gfx1151": Target(GPUTarget("hip", "gfx1151", 32), 64, "v_wmma"),
    "gfx1200": Target(GPUTarget("hip", "gfx1200", 32), 64, "v_wmma"),
    "gfx1201": Target(GPUTarget("hip", "gfx1201", 32), 64, "v_wmma"),
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 64, "v_mfma"),
}


@dataclass(frozen=True)
class Compiled:
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    uses_matrix_unit: bool
    resident_warps: int
    """On one streaming multiprocessor, or one of AMD's SIMDs."""
    load_bytes: tuple[int, ...]
    """For each load from global memory in the code, what one thread reads."""


@contextmanager
def compiling_for(architecture):
    """Turns launches, on CPU tensors, into compiles. Yields the list they end up in.

    Triton specializes the arguments as it would on the card, so this is the code that
    the card would run. A kernel that is launched twice is listed once.
    """
    target, compiled, seen = TARGETS[architecture], [], set()
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: None,
        get_current_target=lambda: target.gpu,
    )
    run = jit.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            compiled.append(_describe(kernel, target))

    with (
        assume_chip(Chip(find_chip(architecture).family, 128)),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(jit.JITFunction, "run", compile_only),
    ):
        yield compiled


def assert_fits(compiled, architecture):
    assert compiled
    for kernel in compiled:
        assert not kernel.spilled_bytes, kernel
        assert kernel.shared_bytes <= TARGETS[architecture].shared_kib * 1024, kernel


def _describe(kernel, target):
    shared = kernel.metadata.shared
    if target.gpu.backend == "cuda":
        assembly = kernel.asm["ptx"]
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
            usage = subprocess.check_output(command, text=True)
        registers, spilled = _number("REG:", usage), _number("STACK:", usage)
        warps = _nvidia_warps(target, kernel.metadata.num_warps, registers, shared)
        loads = _ptx_loads(assembly)
    else:
        assembly = kernel.asm["amdgcn"]
        registers = _number(r"\.vgpr_count:", assembly)
        spilled = _number(r"\.private_segment_fixed_size:", assembly)
        warps, loads = _number("; Occupancy:", assembly), _amd_loads(assembly)
    pattern = target.matrix_instruction
    uses_matrix_unit = bool(pattern and re.search(pattern, assembly))
    return Compiled(
        kernel.name, registers, spilled, shared, uses_matrix_unit, warps, loads
    )


def _nvidia_warps(target, num_warps, registers, shared):
    most = {75: 32, 86: 48, 89: 48, 120: 48}.get(target.gpu.arch, 64)
    # Registers come in eights. From Ampere on, each program takes 1 KiB more.
    kept = 0 if target.gpu.arch == 75 else 1024
    programs = min(
        most // num_warps,
        65536 // (-(-registers // 8) * 8 * 32 * num_warps),
        (target.shared_kib * 1024 + kept) // max(1, shared + kept),
    )
    return programs * num_warps


def _ptx_loads(assembly):
    plain = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bufs](\d+)\s", assembly)
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], (0x\w+|\d+)", assembly)
    sizes = [int(count or 1) * int(bits) // 8 for count, bits in plain]
    return (*sizes, *(int(size, 0) for size in copies))


def _amd_loads(assembly):
    def size(kind):
        if found := re.match(r"dword(?:x(\d))?", kind):
            return 4 * int(found[1] or 1)
        if found := re.search(r"(?:^|_)[bui](\d+)", kind):
            return int(found[1]) // 8
        return 2 if "short" in kind else 1

    return tuple(map(size, re.findall(r"(?:global|buffer)_load_(\w+)", assembly)))


def _number(label, text):
    return int(re.search(label + r"\s*(\d+)", text)[1])
