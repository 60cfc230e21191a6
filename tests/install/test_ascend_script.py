"""scripts/install-ascend, in an empty environment whose pip only records."""

import json
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from platform_plugins.engine.compat import SUPPORTED_VLLM
from tests.support.commands import fake_distribution
from tests.support.server import REPOSITORY

pytestmark = pytest.mark.serverless

INDEX = ("--torch-index", "file:///cpu-builds")
TORCH = "torch==2.12.0+cpu"
PIP = """
import json, os, shutil, sys
from pathlib import Path

site, arguments = Path(__file__).parent, sys.argv[1:]
with (site / "calls").open("a") as calls:
    print(json.dumps([arguments, os.environ.get("VLLM_TARGET_DEVICE")]), file=calls)
if os.environ.get("PIP_FAILS_ON") in arguments:
    sys.exit("pip failed")
if arguments[0] == "uninstall":
    shutil.rmtree(site / f"{arguments[-1]}-0.dist-info")
pins = [argument for argument in arguments if "==" in argument]
if arguments[-1].endswith("[ascend]"):
    pins += os.environ.get("PIP_ALSO_BRINGS", "triton==3").split()
for name, version in (pin.split("==") for pin in pins):
    metadata = site / f"{name.replace('-', '_')}-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text(f"Name: {name}\\nVersion: {version}\\n")
"""
INFO = """
import os
def main(arguments): print("Selected hardware:", os.environ.get("SELECTED", "ascend"))
"""


class Environment:
    def __init__(self, root):
        venv.create(root, symlinks=True)
        self.python = root / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": root}))
        (self.site / "pip.py").write_text(PIP)
        (self.site / "calls").touch()
        (self.site / "platform_plugins/cli").mkdir(parents=True)
        (self.site / "platform_plugins/cli/main.py").write_text(INFO)

    def install(self, *arguments, **env):
        return subprocess.run(
            [REPOSITORY / "scripts/install-ascend", *arguments],
            env={"PATH": os.environ["PATH"], "PYTHON": str(self.python), **env},
            capture_output=True,
            text=True,
        )

    def calls(self):
        return list(map(json.loads, (self.site / "calls").read_text().splitlines()))


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "a venv")


def test_it_installs_in_order_and_nothing_can_bring_cuda_torch(environment):
    result = environment.install(TORCH_CPU_INDEX=INDEX[1])
    assert result.returncode == 0, result.stderr
    calls, devices = zip(*environment.calls(), strict=True)
    torch, torch_npu, _tools, vllm, requirements, ours, cleanup = calls
    assert torch[:-1] == ["install", "--no-deps", "--index-url", INDEX[1], TORCH]
    assert torch[-1].startswith("torchvision==")
    assert torch[-1].endswith("+cpu")
    assert torch_npu == ["install", TORCH, "torch-npu==2.12.0"]
    assert {"--no-deps", "--no-build-isolation", "--no-binary"} < set(vllm)
    assert vllm[-1].startswith("vllm=={}.{}.".format(*SUPPORTED_VLLM[0]))
    assert devices[calls.index(vllm)] == "empty"
    assert requirements == ["install", TORCH, vllm[-1]]
    assert ours == ["install", TORCH, f"{REPOSITORY}[ascend]"]
    assert cleanup == ["uninstall", "--yes", "triton"]


def test_it_stops_at_a_failed_step_and_a_second_run_finishes(environment):
    result = environment.install(*INDEX, PIP_FAILS_ON="torch-npu==2.12.0")
    assert result.returncode == 1
    assert 'stopped at "torch-npu"' in result.stderr
    assert len(environment.calls()) == 2
    assert environment.install().returncode == 0


@pytest.mark.parametrize(
    ("name", "version", "message"),
    [
        ("torch", "2.14.0", "torch 2.14.0 is installed"),
        ("vllm", "0.35.0\nRequires-Dist: torch==2.14.0", "another build of vLLM"),
        ("vllm_ascend", "0.35.0", "vllm-ascend is installed"),
    ],
)
def test_it_replaces_nothing_of_the_users(environment, name, version, message):
    fake_distribution(environment.site, name, version)
    result = environment.install(*INDEX)
    assert result.returncode == 1
    assert message in result.stderr
    assert not environment.calls()


@pytest.mark.parametrize("arguments", [(), INDEX[:1], ("--torch-indx",)])
def test_it_installs_nothing_without_the_index(environment, arguments):
    result = environment.install(*arguments)
    assert result.returncode == 1
    assert "--torch-ind" in result.stderr
    assert not environment.calls()


def test_it_notices_a_replaced_torch(environment):
    result = environment.install(*INDEX, PIP_ALSO_BRINGS="torch==2.14.1")
    assert result.returncode == 1
    assert "pip replaced torch" in result.stderr


def test_it_fails_without_a_usable_card_unless_none_is_expected(environment):
    result = environment.install(*INDEX, SELECTED="cpu")
    assert result.returncode == 1
    assert "Selected hardware: cpu" in result.stdout
    assert "cannot serve on an Ascend card yet" in result.stderr
    assert environment.install("--no-card", SELECTED="cpu").returncode == 0
