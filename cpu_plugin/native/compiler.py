"""Compiles a C file on first use, and keeps the result for later runs."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from platform_plugins import envs
from platform_plugins.log import get_logger

logger = get_logger(__name__)

# As Type in vectors.h.
TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

_HERE = Path(__file__).parent
# GCC's -fopenmp names the libgomp that torch has already loaded, so they share threads.
_FLAGS = (
    "-O2",
    "-shared",
    "-fPIC",
    "-fopenmp",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-strict-aliasing",
)
# By torch's name for what the CPU can do. Not -march=native: a cache can be shared
# between machines, and ATEN_CPU_CAPABILITY should hold here too.
_VECTOR_FLAGS = {
    "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"),
    "AVX2": ("-mavx2", "-mfma", "-mf16c"),
}


class BuildError(Exception):
    """Its message completes a sentence that starts with the kernel's name."""


def built(source: Path, capability: str | None = None, **macros: object) -> Path:
    """The path of a shared library that is known to load."""
    if sys.byteorder != "little":
        raise BuildError("needs a little-endian CPU")
    capability = capability or torch.backends.cpu.get_cpu_capability()
    defines = (f"-D{name}={value}" for name, value in macros.items())
    flags = (*_FLAGS, *_VECTOR_FLAGS.get(capability, ()), *defines)
    if capability == "AVX512" and torch.cpu._is_vnni_supported():
        flags += ("-mavx512vnni",)
    headers = sorted({*_HERE.glob("*.h"), *source.parent.glob("*.h")})
    texts = [file.read_bytes() for file in (source, *headers)]
    key = repr((texts, flags, platform.machine(), platform.libc_ver()))
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    path = envs.cache_folder() / f"{source.stem}-{digest}.so"
    try:
        if not _is_whole(path):
            _compile(source, flags, path)
        ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"could not build or load {path} ({error}); set "
            "VLLM_CACHE_ROOT to a folder that allows writing and executing"
        ) from error
    return path


def why_not(load: Callable[[], object]) -> str | None:
    try:
        load()
    except BuildError as error:
        return str(error)
    return None


def _is_whole(path: Path) -> bool:
    """Loading half a library kills the process, so each ends with its own digest."""
    if not path.exists():
        return False
    data = path.read_bytes()
    if not (is_whole := hashlib.sha256(data[:-32]).digest() == data[-32:]):
        logger.warning("%s is damaged, and is built again.", path)
    return is_whole


def _compile(source: Path, flags: tuple[str, ...], path: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if shutil.which(compiler[0]) is None:
        raise BuildError(
            f"needs a C compiler and found no {compiler[0]!r}; install gcc or set CC"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    # Workers may all compile at once. Renaming means that none loads half a file.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        output = Path(folder, path.name)
        command = [*compiler, *flags, f"-I{_HERE}", str(source), "-o", str(output)]
        result = subprocess.run(
            [*command, "-lm"], capture_output=True, text=True, errors="replace"
        )
        if result.returncode:
            lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise BuildError(f"did not compile with {compiler[0]!r}: {cause}")
        data = output.read_bytes()
        output.write_bytes(data + hashlib.sha256(data).digest())
        output.replace(path)
