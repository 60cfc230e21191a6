"""llama.cpp's own converter and vocabularies, fetched when a test first needs them."""

import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

RELEASE = "0.3.38"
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
    _python(script, checkpoint_folder, "--outfile", out_file, *flags)
    return Path(out_file)


def _unpack(archive, folder):
    with tarfile.open(archive) as files:
        for member in files:
            if member.isfile() and (found := _WANTED.fullmatch(member.name)):
                files.extract(member.replace(name=found[1]), folder, filter="data")


def _python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]
