"""What is wrong with CANN, torch or torch-npu, read from files and the environment.

Nothing here imports them: `import torch` loads torch-npu, which raises without CANN and
aborts the process beside a CUDA build of torch.
"""

import os
import re
from importlib.machinery import PathFinder
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from platform_plugins.api import Software
from platform_plugins.engine.compat import installed_version

# Where CANN's installer puts it, for root and for other users.
CANN_ROOTS = (Path("/usr/local/Ascend"), Path(os.path.expanduser("~/Ascend")))
DRIVER_VERSION = Path("/usr/local/Ascend/driver/version.info")

REINSTALL = "Run scripts/install-ascend in a new virtual environment."
SATURATION = (
    "saturation mode turns an overflow into the largest finite number and NaN into 0, "
    "so the guards could not see a wrong answer. Unset INF_NAN_MODE_ENABLE and "
    "INF_NAN_MODE_FORCE_DISABLE."
)

_GPU_BUILDS = {"cuda": "CUDA", "hip": "ROCm", "xpu": "XPU"}
# Development builds are numbered by date, in every release series.
_LONG_PROMPT_BUG = range(2000_01_01, 2025_03_20)


def describe() -> Software:
    versions = {
        "torch-npu": installed_version("torch-npu"),
        "CANN": _cann_version(),
        "Ascend driver": _read_version(DRIVER_VERSION),
    }
    autoloads = os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1"
    if not (versions["torch-npu"] and autoloads and (found := loading_problems())):
        return Software(versions)
    return Software(
        versions,
        f"`import torch` loads torch-npu, but {' Also, '.join(found)} To use other "
        "hardware, uninstall torch-npu or set TORCH_DEVICE_BACKEND_AUTOLOAD=0.",
    )


def loading_problems() -> list[str]:
    """Why torch-npu cannot be imported, each with its cure."""
    return [problem for problem in (_cann_problem(), _torch_problem()) if problem]


def long_prompt_problem(torch_npu_version: str) -> str | None:
    if (Version(torch_npu_version).dev or 0) not in _LONG_PROMPT_BUG:
        return None
    return (
        f'torch-npu {torch_npu_version} can answer a long prompt with "!!!!", a bug '
        f"of its builds before dev20250320. {REINSTALL}"
    )


def saturation_problem() -> str | None:
    # torch-npu leaves IEEE mode for either variable alone.
    enabled = os.environ.get("INF_NAN_MODE_ENABLE", "1").strip()
    disabled = os.environ.get("INF_NAN_MODE_FORCE_DISABLE", "0").strip()
    return SATURATION if enabled == "0" or disabled == "1" else None


def _cann_problem() -> str | None:
    for name in ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH"):
        if not (folder := os.environ.get(name)):
            state = f"{name} is not set"
        elif not os.path.isdir(folder):
            state = f"{name} is {folder}, which is not a folder"
        else:
            continue
        if script := _set_env_script():
            return f"CANN is not set up: {state}. Run `source {script}`."
        return (
            f"CANN was not found: {state}. Install the CANN toolkit and its operators "
            "for the 910B, then source its set_env.sh."
        )
    return None


def _set_env_script() -> Path | None:
    scripts = (
        root / folder / "set_env.sh"
        for root in CANN_ROOTS
        for folder in ("cann", "ascend-toolkit")
    )
    return next(filter(os.path.isfile, scripts), None)


def _torch_problem() -> str | None:
    torch_npu = installed_version("torch-npu")
    if torch_npu is None:
        return f"torch-npu is not installed. {REINSTALL}"
    if problem := long_prompt_problem(torch_npu):
        return problem
    build = _torch_build()
    if (torch := build.get("__version__")) is None:
        return f"torch is not installed. {REINSTALL}"
    for field, kind in _GPU_BUILDS.items():
        if field in build:
            return (
                f"torch {torch} is a {kind} build, and torch-npu loads only beside a "
                f"CPU build. {REINSTALL}"
            )
    for needed in map(Requirement, requires("torch-npu") or ()):
        applies = needed.marker is None or needed.marker.evaluate()
        fits = needed.specifier.contains(torch, prereleases=True)
        if needed.name == "torch" and applies and not fits:
            return (
                f"torch-npu {torch_npu} needs torch{needed.specifier}, and torch is "
                f"{torch}. {REINSTALL}"
            )
    return None


def _torch_build() -> dict[str, str]:
    """The strings in torch/version.py. PyPI's metadata does not name the build."""
    spec = PathFinder.find_spec("torch")
    if spec is None or spec.origin is None:
        return {}
    text = Path(spec.origin).with_name("version.py").read_text()
    return dict(re.findall(r"""^(\w+)[^=\n]*= *['"](.+)['"]""", text, re.MULTILINE))


def _cann_version() -> str | None:
    if home := os.environ.get("ASCEND_HOME_PATH"):
        records = Path(home).glob("*-linux/ascend_toolkit_install.info")
        if record := next(records, None):
            return _read_version(record)
        if os.path.isdir(home):
            return "unknown"
    return "installed, but not set up" if _set_env_script() else None


def _read_version(record: Path) -> str | None:
    if not os.path.isfile(record):
        return None
    text = record.read_text() if os.access(record, os.R_OK) else ""
    found = re.search(r"^version=(\S+)", text, re.IGNORECASE | re.MULTILINE)
    return found[1] if found else "unknown"
