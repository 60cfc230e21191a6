"""Fetches vLLM's own tests, and runs some of them on a simulated H100."""

import json
import os
import shlex
import subprocess
import sys
import tarfile
from importlib.metadata import entry_points, version
from pathlib import Path

from tests.support import cards
from tests.support.commands import run

_SITE = Path(__file__).with_name("site")
# By what we change. A pattern may match in only one of the releases that we support.
SUITES = {
    "configuration": (
        "test_config.py",
        "config",
        "engine/test_arg_utils.py",
        "transformers_utils/test_[cr]*.py",
    ),
    "loaders": ("model_executor/model_loader/test_*.py",),
    "quantization": ("quantization",),
    "scheduler": ("v1/core/test_*scheduler.py", "v1/core/test_pr*.py"),
    "structured output": ("v1/structured_output",),
    "sampling": (
        "test_sampling_params.py",
        "test_request_input_bounds.py",
        "v1/sample",
    ),
    "OpenAI routes": ("entrypoints/unit_tests/openai",),
    "OpenAI server": (
        "entrypoints/**/openai/chat_completion/test_chat_logit_bias_validation.py",
        "entrypoints/**/openai/chat_completion/test_chat_completion.py",
    ),
}


def fetch_tests(folder):
    """Without the package's own `vllm`, which would hide the installed one."""
    wanted = f"vllm=={version('vllm')}"
    run("unearth", "--no-binary", "--download", folder, wanted).check_returncode()
    (package,) = folder.glob("*.tar.gz")
    with tarfile.open(package) as files:
        parts = ("tests", "examples", "pyproject.toml")
        members = [m for m in files if m.name.partition("/")[2].startswith(parts)]
        files.extractall(folder, members, filter="data")
    return folder / package.name.removesuffix(".tar.gz")


def run_suites(source, suites, hub, folder, plugins):
    """For each test, its outcome and the end of any traceback."""
    (programs := folder / "bin").mkdir(parents=True)
    command = shlex.join([sys.executable, str(_SITE / "serve.py")])
    (programs / "vllm").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (programs / "vllm").chmod(0o755)
    env = os.environ | cards.ENVIRONMENT
    env |= {
        "SIMULATED_CARD": "h100",
        "PATH": f"{programs}{os.pathsep}{env['PATH']}",
        "PYTHONPATH": str(_SITE),
        "RESULTS": str(folder / "results.json"),
        "HF_HUB_CACHE": str(hub),
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    if not plugins:
        names = entry_points(group="vllm.general_plugins").names - {"platform_plugins"}
        env["VLLM_PLUGINS"] = ",".join(names)
    patterns = [pattern for suite in suites for pattern in SUITES[suite]]
    paths = sorted({p for pattern in patterns for p in source.glob(f"tests/{pattern}")})
    options = [
        "-p",
        "on_a_simulated_card",
        "-p",
        "no:cacheprovider",
        "-v",
        "--tb=short",
    ]
    options += ["--continue-on-collection-errors", "--basetemp", folder / "tmp"]
    options += ["--timeout=40", "--durations=25"]
    with open(folder / "log", "w") as log:
        subprocess.run(
            [Path(sys.executable).with_name("pytest"), *options, *paths],
            cwd=source,
            env=env,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    return json.loads((folder / "results.json").read_text())
