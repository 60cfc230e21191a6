"""What the simulator needs beyond the checkout, made once for each environment."""

import hashlib
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

TORCH_NPU_VERSION = "2.12.0"

_CACHE = Path(sys.prefix, "npu-simulator")
_SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"


def device_library():
    source = Path(__file__).with_name("device.cpp")
    torch = Path(sysconfig.get_path("platlib"), "torch")
    digest = hashlib.sha256(source.read_bytes() + (torch / "version.py").read_bytes())
    library = _CACHE / f"device-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        with _scratch() as folder:
            command = ["g++", "-std=c++20", "-shared", "-fPIC", "-O0", source]
            command += [f"-I{torch}/include", f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, "-o", f"{folder}/built"], check=True)
            Path(folder, "built").rename(library)
    return library


def vendor_schemas():
    """The real wheel's list of operators. Installing the wheel would break torch."""
    schemas = _CACHE / f"torch-npu-{TORCH_NPU_VERSION}.yaml"
    if not schemas.exists():
        with _scratch() as folder:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            pip += ["--python-version", "3.11"]  # the newest Pythons have no wheel
            wanted = f"torch-npu=={TORCH_NPU_VERSION}"
            subprocess.run([*pip, "--dest", folder, wanted], check=True)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                Path(wheel.extract(_SCHEMAS, folder)).rename(schemas)
    return schemas.read_text()


def _scratch():
    _CACHE.mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(dir=_CACHE)
