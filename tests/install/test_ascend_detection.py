"""Ascend machines in each state of repair, built in a temporary folder."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from ascend_plugin import detection, software
from ascend_plugin.startup import check_device
from platform_plugins import pci
from platform_plugins.engine.platforms.selection import select
from platform_plugins.hardware import Presence
from tests.support.commands import fake_distribution, run

pytestmark = pytest.mark.serverless

SATURATING = [("INF_NAN_MODE_ENABLE", "0"), ("INF_NAN_MODE_FORCE_DISABLE", "1")]
CUDA_TORCH = {"version": "2.14.0+cu130", "cuda": "13.0"}


class Machine:
    """A working Atlas A2 server, except that importing its torch aborts."""

    def __init__(self, root, monkeypatch):
        self.root, self.site, self.patch = root, root / "site", monkeypatch
        self.cann = root / "Ascend" / "cann"
        for node in ("davinci3", "davinci_manager"):
            self.write(f"dev/{node}")
        self.write("Ascend/cann/set_env.sh")
        self.write("Ascend/cann/opp/version.info")
        self.write(
            "Ascend/cann/aarch64-linux/ascend_toolkit_install.info",
            "package_name=Ascend-cann-toolkit\ninnerversion=V100\nversion=9.1.0\n",
        )
        self.write("Ascend/driver/version.info", "Version=25.5.2\n")
        self.write("site/torch/__init__.py", self.aborting("torch was imported"))
        self.chip(0xD802)
        self.torch()
        self.torch_npu()
        monkeypatch.setattr(pci, "DEVICES", root / "pci")
        monkeypatch.setattr(detection, "DEVICE_NODES", root / "dev")
        monkeypatch.setattr(software, "CANN_ROOTS", (root / "Ascend",))
        monkeypatch.setattr(
            software, "DRIVER_VERSION", root / "Ascend/driver/version.info"
        )
        monkeypatch.setenv("ASCEND_HOME_PATH", str(self.cann))
        monkeypatch.setenv("ASCEND_OPP_PATH", str(self.cann / "opp"))
        monkeypatch.syspath_prepend(self.site)

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def remove(self, pattern):
        for path in self.root.glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def aborting(self, marker):
        return (
            f"import os, resource; open({str(self.root / marker)!r}, 'w')\n"
            "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
        )

    def chip(self, device_id, pci_class="0x120000"):
        self.write("pci/0000:c1:00.0/vendor", "0x19e5\n")
        self.write("pci/0000:c1:00.0/device", f"{device_id:#x}\n")
        self.write("pci/0000:c1:00.0/class", f"{pci_class}\n")

    def torch(self, version="2.14.0+cpu", cuda=None, hip=None):
        self.write(
            "site/torch/version.py",
            f"__all__ = ['__version__', 'cuda']\n__version__ = {version!r}\n"
            f"cuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}\n",
        )

    def torch_npu(self, version="2.14.0"):
        self.remove("site/torch_npu-*")
        entry = "[torch.backends]\ntorch_npu = torch_npu:_autoload\n"
        fake_distribution(self.site, "torch_npu", version, entry)
        with (self.site / f"torch_npu-{version}.dist-info/METADATA").open("a") as file:
            file.write("Requires-Dist: torch==2.14.0.*\nRequires-Dist: numpy\n")

    def forbid(self, node):
        # Permission bits do not stop root, whom the tests may run as.
        self.patch.setattr(os, "access", lambda path, _: path.name != node)

    def info(self, *arguments):
        return run("vllm-platform", "info", *arguments, PYTHONPATH=self.site)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def test_a_working_card_is_usable(machine):
    assert detection.detect().presence is Presence.USABLE
    assert software.describe().torch_problem is None
    assert software.describe().versions == {
        "torch-npu": "2.14.0",
        "CANN": "9.1.0",
        "Ascend driver": "25.5.2",
    }


def test_the_nodes_are_enough_where_the_bus_is_hidden(machine):
    machine.remove("pci")
    assert detection.detect().presence is Presence.USABLE


def test_one_permitted_card_is_enough(machine):
    machine.write("dev/davinci0")
    machine.forbid("davinci0")
    assert detection.detect().presence is Presence.USABLE


@pytest.mark.parametrize(
    ("device_id", "pci_class"),
    [(0x1711, "0x030000"), (0xA250, "0x120000")],
    ids=["the BMC's display", "Kunpeng's compressor"],
)
def test_huaweis_other_devices_are_not_cards(machine, device_id, pci_class):
    machine.remove("dev")
    machine.chip(device_id, pci_class)
    assert detection.detect().presence is Presence.ABSENT


FAULTS = {
    "`npu-smi info`": lambda m: m.remove("dev"),
    "davinci_manager is missing": lambda m: m.remove("dev/davinci_manager"),
    "davinci<N> is missing": lambda m: m.remove("dev/davinci3"),
    "davinci3. Join the group": lambda m: m.forbid("davinci3"),
    "davinci_manager. Join the group": lambda m: m.forbid("davinci_manager"),
    "Install the CANN toolkit": lambda m: m.remove("Ascend"),
    "cann/set_env.sh`": lambda m: m.patch.delenv("ASCEND_HOME_PATH"),
    "opp, which is not a folder": lambda m: m.remove("Ascend/cann/opp"),
    "torch-npu is not installed. Run": lambda m: m.remove("site/torch_npu-*"),
    "2.14.0+cu130 is a CUDA build": lambda m: m.torch(**CUDA_TORCH),
    "is a ROCm build": lambda m: m.torch("2.14.0+rocm7.2", hip="7.2"),
    "needs torch==2.14.0.*, and torch is 2.13.0": lambda m: m.torch("2.13.0+cpu"),
    "long prompt": lambda m: m.torch_npu("2.5.1.dev20250308"),
    "Unset INF_NAN_MODE_ENABLE": lambda m: m.patch.setenv(*SATURATING[0]),
    "saturation mode": lambda m: m.patch.setenv(*SATURATING[1]),
    "an Ascend 310P": lambda m: m.chip(0xD500),
    "19e5:d806": lambda m: m.chip(0xD806),
}


@pytest.mark.parametrize("message", FAULTS)
def test_an_unusable_card_comes_with_the_cure(machine, message):
    FAULTS[message](machine)
    found = detection.detect()
    assert found.presence is Presence.UNUSABLE
    assert message in found.reason
    assert "Also" not in found.reason


def test_every_fault_is_named_at_once(machine):
    messages = ["`npu-smi info`", "Install the CANN toolkit", "is a ROCm build"]
    for message in messages:
        FAULTS[message](machine)
    assert all(message in detection.detect().reason for message in messages)


@pytest.mark.parametrize("version", ["2.5.1.dev20250320", "2.14.0.dev3", "2.14.0rc1"])
def test_other_builds_are_not_accused_of_the_long_prompt_bug(version):
    assert software.long_prompt_problem(version) is None


def test_torch_is_safe_to_import_when_it_does_not_load_torch_npu(machine):
    machine.torch(**CUDA_TORCH)
    assert "uninstall torch-npu" in software.describe().torch_problem
    machine.patch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    assert software.describe().torch_problem is None


def test_info_diagnoses_a_broken_install_without_importing_torch(machine):
    machine.torch(**CUDA_TORCH)
    machine.patch.delenv("ASCEND_HOME_PATH")
    result = machine.info()
    assert (result.returncode, result.stderr) == (1, "")
    assert "ASCEND_HOME_PATH is not set" in result.stdout
    assert "is a CUDA build" in result.stdout
    report = json.loads(machine.info("--json").stdout)
    assert report["versions"]["torch-npu"] == "2.14.0"
    assert report["hardware"]["cuda"]["presence"] == "unknown"
    assert not (machine.root / "torch was imported").exists()


@pytest.mark.parametrize("failure", ["Aborted", "libascend_hal.so"])
def test_info_survives_a_failure_that_no_file_shows(machine, failure):
    if failure != "Aborted":
        machine.write("site/torch/__init__.py", f"raise ImportError({failure!r})")
    result = machine.info("--json")
    assert result.returncode == 1
    assert failure in json.loads(result.stdout)["reason"]


def test_we_step_aside_for_vllm_ascend(tmp_path, monkeypatch):
    entry = "[vllm.platform_plugins]\nascend = vllm_ascend:register\n"
    fake_distribution(tmp_path, "vllm_ascend", "0.35.0", entry)
    module = SimpleNamespace(register=lambda: "vllm_ascend.platform.NPUPlatform")
    monkeypatch.setitem(sys.modules, "vllm_ascend", module)
    monkeypatch.setitem(sys.modules, "vllm.envs", SimpleNamespace(VLLM_PLUGINS=None))
    Machine(tmp_path, monkeypatch)
    monkeypatch.syspath_prepend(tmp_path)
    assert detection.detect().presence is Presence.USABLE
    selection = select.__wrapped__()
    assert (selection.hardware, selection.refused) == (None, False)
    assert selection.reason == "the platform plugin 'ascend' claims this machine"


@pytest.fixture
def start(monkeypatch):
    def check(version="2.14.0", ieee=True):
        npu = SimpleNamespace(utils=SimpleNamespace(is_support_inf_nan=lambda: ieee))
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "torch", SimpleNamespace(npu=npu))
            patch.setitem(
                sys.modules, "torch_npu", SimpleNamespace(__version__=version)
            )
            check_device()

    return check


def test_start_up_refuses_a_saturating_device_and_a_buggy_build(start):
    start()
    with pytest.raises(RuntimeError, match=r"saturation mode.*Atlas A2"):
        start(ieee=False)
    with pytest.raises(RuntimeError, match=r"long prompt.*install-ascend"):
        start("2.5.1.dev20250308")


@pytest.mark.parametrize(("name", "value"), SATURATING)
def test_start_up_refuses_saturation_in_the_environment(
    start, monkeypatch, name, value
):
    monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match=f"Unset.*{name}"):
        start()
