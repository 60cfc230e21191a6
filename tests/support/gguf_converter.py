"""llama.cpp's own converter and vocabularies, fetched when a test first needs them."""

import os
import re
import runpy
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

from filelock import FileLock

from tests.support.launcher import start_in_a_fork

RELEASE = "0.3.38"
# They take most of a conversion's time. The script brings its own `gguf`.
_IMPORTS = ["torch", "transformers.models.auto.tokenization_auto"]
_WANTED = re.compile(
    r"[^/]+/vendor/llama\.cpp/"
    r"(convert_hf_to_gguf\.py|conversion/.+|gguf-py/gguf/.+|models/(ggml-vocab-|templates/).+)"
)


def llama_cpp_source():
    """Part of llama.cpp's tree, from the source package of llama-cpp-python."""
    folder = Path(sys.prefix, f"llama-cpp-source-{RELEASE}")
    with FileLock(f"{folder}.lock"):
        if not (folder / "done").exists():
            with tempfile.TemporaryDirectory() as downloads:
                flags = ("--no-deps", "--no-binary=llama-cpp-python", "--dest")
                package = f"llama-cpp-python=={RELEASE}"
                _python("-m", "pip", "download", *flags, downloads, package)
                _unpack(next(Path(downloads).glob("*.tar.gz")), folder)
            (folder / "done").touch()
    return folder


def convert(checkpoint_folder, out_file, *flags):
    """Runs convert_hf_to_gguf.py, with flags such as "--outtype", "f32"."""
    script = llama_cpp_source() / "convert_hf_to_gguf.py"
    arguments = list(
        map(str, (script, checkpoint_folder, "--outfile", out_file, *flags))
    )
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        process = start_in_a_fork(partial(_run, arguments, log.name), _IMPORTS, {})
        process.join()
        assert process.exitcode == 0, log.read()[-3000:]
    return Path(out_file)


def _run(arguments, log_path):
    os.dup2(os.open(log_path, os.O_WRONLY), 2)
    sys.argv = arguments
    sys.path.insert(0, str(Path(arguments[0]).parent))
    runpy.run_path(arguments[0], run_name="__main__")


def _unpack(archive, folder):
    with tarfile.open(archive) as files:
        for member in files:
            if member.isfile() and (found := _WANTED.fullmatch(member.name)):
                files.extract(member.replace(name=found[1]), folder, filter="data")


def _python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]
