"""The README's commands, as they stand on the page."""

import json
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.installs import ENV, new_environment, run
from tests.support.models import DISTILGPT2
from tests.support.oracle import assert_greedy
from tests.support.server import REPOSITORY, Server

PAGE = (REPOSITORY / "README.md").read_text()
_BLOCKS = "".join(re.findall(r"```bash\n(.*?)```", PAGE, re.S))
COMMANDS = [
    line.partition("  #")[0].strip()
    for line in _BLOCKS.replace("\\\n", "").splitlines()
]
INSTALL, INFO, WRITE, SERVE, ASK, DOCTOR, MAKE_SERVE, MAKE_TEST = COMMANDS
EXTRAS = re.findall("`(pip install .*?)`", PAGE)


def test_make_test_is_what_ci_runs():
    assert MAKE_TEST in (REPOSITORY / ".ci/run").read_text().splitlines()


def test_each_extra_exists():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    named = {re.search(r"\[(\w+)]", command)[1] for command in EXTRAS}
    assert named == {"cpu", "cuda", "rocm"} <= project["optional-dependencies"].keys()


@pytest.mark.full
def test_make_serve(tmp_path):
    vllm = tmp_path / "vllm"
    make = f'cd {shlex.quote(str(REPOSITORY))}; shift 2; exec {MAKE_SERVE} ARGS="$*"'
    vllm.write_text(f"#!/bin/sh\n{make}\n")
    vllm.chmod(0o755)
    with Server("HuggingFaceTB/SmolLM2-135M-Instruct", command=vllm) as server:
        assert "Paris" in server.complete("The capital of France is").text


@pytest.fixture
def programs(tmp_path_factory):
    home = tmp_path_factory.mktemp("readme") / "env"
    yield new_environment(home, Path(sys.executable))
    shutil.rmtree(home)


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_the_example_outside_the_checkout(releases, programs, tmp_path, monkeypatch):
    """tests/install/test_clean_installs.py serves from a wheel and from an sdist."""
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    monkeypatch.chdir(tmp_path)

    def shell(command):
        url, path = releases["git"].removeprefix("git+"), f"{programs}:{ENV['PATH']}"
        return run("sh", "-c", command, cwd=tmp_path, URL=url, PATH=path)

    def at(server, command):
        address = server.url.removeprefix("http://")
        return shell(command.replace("localhost:8000", address))

    def serve(command):
        return Server(*shlex.split(command)[2:], command=programs / "vllm")

    shell(INSTALL)
    assert "NATIVE_PAGED" in shell(INFO)
    shell(WRITE)
    with serve(SERVE) as server:
        assert json.loads(at(server, ASK))["choices"][0]["text"] == "!!!!!!!!"
        assert "overflow of float16" in at(server, f"{DOCTOR}; test $? = 1")
    with serve(SERVE.removesuffix("--guards off")) as server:
        answer = json.loads(at(server, ASK))["choices"][0]["text"]
        choice = server.complete("The capital of France is", logprobs=0)
    assert_greedy(DISTILGPT2, choice, "float16")
    assert answer == choice.text
    assert f'`"{answer}"`' in PAGE
    for command in EXTRAS:
        shell(f"{command} --dry-run --no-deps")
