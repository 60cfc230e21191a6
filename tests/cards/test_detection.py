"""Cards that are present but unusable, on a simulated PCI bus."""

import pytest
import torch
import vllm.platforms

from cuda_plugin import detection as nvidia
from platform_plugins import pci
from platform_plugins.engine.platforms.selection import select
from platform_plugins.hardware import find_chip
from rocm_plugin import detection as amd

pytestmark = pytest.mark.serverless


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Builds a machine, and returns what the plugin decides on it."""

    def decide(vendor, build, answers=False, driver=13, kfd=True, pci_class="0x030000"):
        card = tmp_path / "pci" / "0000:01:00.0"
        card.mkdir(parents=True)
        (card / "vendor").write_text({"cuda": "0x10de\n", "rocm": "0x1002\n"}[vendor])
        (card / "class").write_text(pci_class + "\n")
        if kfd:
            (tmp_path / "kfd").touch()
        monkeypatch.setattr(pci, "DEVICES", card.parent)
        monkeypatch.setattr(amd, "COMPUTE_DEVICE", tmp_path / "kfd")
        monkeypatch.setattr(torch.version, "cuda", "13.0" if build == "cuda" else None)
        monkeypatch.setattr(torch.version, "hip", "7.2" if build == "rocm" else None)
        monkeypatch.setattr(nvidia.ctypes, "CDLL", lambda _: Libcuda(driver))
        if answers:
            monkeypatch.setattr(
                vllm.platforms, f"{vendor}_platform_plugin", lambda: "it"
            )
            monkeypatch.setitem(
                vllm.platforms.builtin_platform_plugins, vendor, lambda: "it"
            )
        if vendor != "cuda" or not answers:
            monkeypatch.setattr(vllm.platforms, "cuda_platform_plugin", lambda: None)
            monkeypatch.setitem(
                vllm.platforms.builtin_platform_plugins, "cuda", lambda: None
            )
        return select.__wrapped__()

    return decide


class Libcuda:
    def __init__(self, major):
        self.major = major

    def cuDriverGetVersion(self, version):
        version._obj.value = self.major * 1000 + 40
        return 0


@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
def test_a_working_card_is_chosen(machine, vendor):
    assert machine(vendor, build=vendor, answers=True).hardware.name == vendor


@pytest.mark.parametrize(
    ("state", "cure"),
    [
        ({"vendor": "cuda", "build": "cuda"}, "--gpus all"),
        ({"vendor": "cuda", "build": "cpu"}, "not a CUDA build"),
        ({"vendor": "cuda", "build": "cuda", "answers": True, "driver": 12}, "Upgrade"),
        ({"vendor": "rocm", "build": "cuda"}, "Install vLLM's ROCm wheel"),
        ({"vendor": "rocm", "build": "rocm", "kfd": False}, "--device /dev/kfd"),
        ({"vendor": "rocm", "build": "rocm"}, "Install the amdsmi package"),
    ],
)
def test_an_unusable_card_is_refused_with_the_cure(machine, state, cure):
    selection = machine(**state)
    assert selection.refused
    assert cure in selection.reason
    assert "VLLM_PLATFORM_HARDWARE=cpu" in selection.reason


def test_an_old_driver_serves_with_the_compatibility_libraries(machine, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_CUDA_COMPATIBILITY", "1")
    assert machine("cuda", "cuda", answers=True, driver=12).hardware.name == "cuda"


def test_the_vendors_other_devices_are_not_cards(machine):
    audio = "0x040300"
    assert "no accelerator" in machine("rocm", build="cuda", pci_class=audio).reason


def test_unlisted_chips_still_get_a_row():
    assert find_chip("sm_87").family == "sm_86"
    assert find_chip("sm_130").gemm_order == find_chip("sm_120").gemm_order != ()
    assert (find_chip("sm_70").family, find_chip("sm_70").bfloat16) == ("sm_70", False)
    assert "MI300" in find_chip("gfx942:sramecc+:xnack-").cards
    assert not find_chip("gfx1010").bfloat16
    assert find_chip("gfx1250").is_narrow("ROCM_ATTN")
