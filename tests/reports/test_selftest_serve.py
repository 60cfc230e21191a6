"""`vllm-platform selftest --serve`, as a user runs it."""

import getpass
import json
from pathlib import Path

import pytest

from tests.guards.test_audit import DEVICE
from tests.support.commands import run
from tests.support.server import REPOSITORY

pytestmark = pytest.mark.full


def selftest(folder, *arguments, **env):
    file = folder / "report.json"
    command = "selftest", "--serve", "--json", file, *arguments
    result = run("vllm-platform", *command, HF_HUB_OFFLINE=1, **env)
    print(result.stdout, result.stderr)
    for private in (str(Path.home()), str(Path.cwd()), "/tmp", f"/{getpass.getuser()}"):
        assert private not in file.read_text()
    return result.returncode, json.loads(file.read_text())


@pytest.mark.timeout(900)
def test_this_machine_passes(tmp_path):
    status, report = selftest(tmp_path)
    assert status == 0
    assert report["seconds"] < 600
    assert sum("gap" in result for result in report["results"]) == 6
    assert report["tokens_per_second"].keys() == {"guards on", "guards off"}


def test_it_fails_where_nothing_cures_the_overflow(tmp_path):
    site = tmp_path / "sitecustomize.py"
    site.write_text(
        "import sys\nif 'serve' in sys.argv: sys.argv.append('--guards=off')"
    )
    status, report = selftest(tmp_path, "--only", "rare", PYTHONPATH=tmp_path)
    assert status == 1
    assert "not finite" in report["results"][0]["error"]


def test_it_fails_where_the_audit_swaps_a_wrong_kernel(tmp_path):
    site = tmp_path / "sitecustomize.py"
    site.write_text(f"import sys\nif 'serve' in sys.argv: sys.argv += {list(DEVICE)}")
    env = {"PYTHONPATH": f"{tmp_path}:{REPOSITORY}", "WRONG": "decode"}
    status, report = selftest(tmp_path, "--only", "rare", **env)
    assert status == 1
    assert "serves by default is wrong" in report["results"][0]["error"]
