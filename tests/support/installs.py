"""Releases of the checkout, and new environments to install them in."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.support.server import REPOSITORY

UV = Path(sys.executable).with_name("uv")
ENV = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}


def run(*command, cwd, **env):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=ENV | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_releases(folder):
    """Made from the files as they are, committed or not."""
    source = folder / "source"
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(REPOSITORY, source, ignore=ignored)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "Release")):
        run("git", *command, cwd=source)
    # The wheel is built from the sdist.
    run(UV, "build", "--python", sys.executable, "--out-dir", folder, cwd=source)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{source.as_uri()}"}


def from_conda_forge(prefix, *packages):
    if not shutil.which("micromamba"):
        pytest.skip(f"needs {packages[0]}, or micromamba")
    create = ("micromamba", "create", "--yes", "--prefix", prefix, *packages)
    run(*create, "--override-channels", "--channel", "conda-forge", cwd=prefix.parent)
    return prefix


def new_environment(home, python):
    """Its folder of programs. It has pip and the vLLM under test."""
    run(UV, "venv", "--python", python, home, cwd=home.parent)
    packages = f"vllm=={metadata.version('vllm')}", "pip"
    run(UV, "pip", "install", "--python", home / "bin/python", *packages, cwd=home)
    return home / "bin"
