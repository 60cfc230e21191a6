"""Each kind of release, in a new environment outside the checkout."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.support.installs import UV, from_conda_forge, new_environment, run
from tests.support.models import random_prompt
from tests.support.oracle import assert_greedy
from tests.support.server import REPOSITORY, Server


def test_the_wheel_has_every_source_and_no_simulator(releases):
    packed = set(zipfile.ZipFile(releases["wheel"]).namelist())
    sources = {
        str(path.relative_to(REPOSITORY))
        for package in (*REPOSITORY.glob("*_plugin"), REPOSITORY / "platform_plugins")
        for path in package.rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert {name for name in packed if ".dist-info/" not in name} == sources


def find_python(version, prefix):
    """The machine's own, or else conda-forge's, installed under `prefix`."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    found = [*pyenv.glob(f"{version}.*/bin/python"), shutil.which(f"python{version}")]
    return found[0] or from_conda_forge(prefix, f"python={version}") / "bin/python"


def files_of(folder):
    return {
        path: path.stat().st_mtime_ns
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("kind", "version"), [("sdist", "3.12"), ("wheel", "3.14")])
def test_it_serves_and_then_leaves_vllm_as_it_was(
    releases, checkpoints, tmp_path, monkeypatch, kind, version
):
    """tests/reports/test_readme.py has a git URL, and the checkout's own Python."""
    home = tmp_path / "env"
    python = new_environment(home, find_python(version, tmp_path / "python")) / "python"
    before = files_of(home)

    # The images' own step: with uv for one, and with pip for the other.
    path = f"{UV.parent}:/usr/bin:/bin" if kind == "wheel" else "/usr/bin:/bin"
    install = (REPOSITORY / "docker/install", releases[kind])
    run(*install, cwd=tmp_path, PYTHON=str(python), PATH=path)

    monkeypatch.chdir(tmp_path)
    model = checkpoints.trapped()
    with Server(model, "--dtype", "float16", command=home / "bin/vllm") as server:
        assert_greedy(
            model, server.complete(random_prompt(9, 0), logprobs=0), "float16"
        )
        assert "Using NATIVE_PAGED" in server.log
        assert "sentinel on, recovery on" in server.log
        run(
            python, REPOSITORY / "docker/health-check", server.process.pid, cwd=tmp_path
        )

    run(UV, "pip", "uninstall", "--python", python, "vllm-platform-plugins", cwd=home)
    after = files_of(home)
    assert before.items() <= after.items()
    assert not [
        path
        for path in after.keys() - before.keys()
        if "_plugin" in str(path.relative_to(home))
    ]
    shutil.rmtree(home)
