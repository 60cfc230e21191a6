"""What the simulator needs beyond the checkout, made once for each environment."""

import hashlib
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from contextlib import contextmanager
from pathlib import Path

TORCH_NPU_VERSION = "2.12.0"
VLLM_ASCEND_VERSION = "0.35.0rc1"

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
        with _scratch() as folder, _wheel(f"torch-npu=={TORCH_NPU_VERSION}") as wheel:
            Path(wheel.extract(_SCHEMAS, folder)).rename(schemas)
    return schemas.read_text()


def guest_packages():
    """vllm-ascend's wheel, unpacked since it pins development builds of the vendor's
    torch, with torch-npu's graph compiler and shape functions."""
    site = _CACHE / f"vllm-ascend-{VLLM_ASCEND_VERSION}-{TORCH_NPU_VERSION}"
    if not site.exists():
        with _scratch() as folder:
            built, npu = Path(folder, "site"), Path(folder, "torch_npu")
            with _wheel(f"vllm-ascend=={VLLM_ASCEND_VERSION}") as wheel:
                wheel.extractall(built)
            with _wheel(f"torch-npu=={TORCH_NPU_VERSION}") as wheel:
                wheel.extractall(
                    folder, [n for n in wheel.namelist() if n[-3:] == ".py"]
                )
            (npu / "dynamo/npugraph_ex").rename(built / "npugraph_ex")
            shapes = npu / "op_plugin/meta/_meta_registrations.py"
            shapes.rename(built / "torch_npu_meta.py")
            built.rename(site)
    return site


@contextmanager
def _wheel(wanted):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    pip += ["--python-version", "3.11"]  # the newest Pythons have no wheel
    with _scratch() as folder:
        subprocess.run([*pip, "--dest", folder, wanted], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            yield wheel


def _scratch():
    _CACHE.mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(dir=_CACHE)
