"""Whether there is an Ascend card that this install can use, and if not, the cure."""

import os
from pathlib import Path

from ascend_plugin import software
from platform_plugins import envs, pci
from platform_plugins.api import Detection, Presence

DEVICE_NODES = Path("/dev")

_HUAWEI = 0x19E5
# Huawei's other ids include its servers' display chips and Kunpeng's compressors.
_NPU_IDS = range(0xD000, 0xE000)
_ATLAS_A2 = 0xD802
_OTHER_CHIPS = {
    0xD100: "an Ascend 310",
    0xD500: "an Ascend 310P",
    0xD801: "a first-generation Ascend 910",
    0xD803: "an Atlas A3",
}


def detect() -> Detection:
    chips = {chip for chip in pci.device_ids(_HUAWEI) if chip in _NPU_IDS}
    # A sandboxed container has the nodes and no PCI bus.
    cards = sorted(DEVICE_NODES.glob("davinci[0-9]*"))
    if not chips and not cards:
        return Detection(Presence.ABSENT, "no Ascend card was found")
    if chips and _ATLAS_A2 not in chips:
        return _unusable(_chip_problem(min(chips)))
    problems = [
        _driver_problem(cards),
        *software.loading_problems(),
        software.saturation_problem(),
    ]
    if any(problems):
        return _unusable(" Also, ".join(filter(None, problems)))
    return Detection(Presence.USABLE, "Ascend's driver reports a card")


def _unusable(problem: str) -> Detection:
    return Detection(Presence.UNUSABLE, f"An Ascend card is present, but {problem}")


def _chip_problem(chip: int) -> str:
    name = _OTHER_CHIPS.get(chip, f"PCI device {_HUAWEI:x}:{chip:x}")
    return (
        f"it is {name}, and these kernels are written for the Atlas A2 (910B). Use "
        f"vllm-ascend, or set {envs.HARDWARE}=ascend to try them anyway."
    )


def _driver_problem(cards: list[Path]) -> str | None:
    manager = DEVICE_NODES / "davinci_manager"
    if not cards or not manager.exists():
        return (
            f"{manager if cards else DEVICE_NODES / 'davinci<N>'} is missing. Install "
            "or reload Ascend's driver until `npu-smi info` lists the card; give a "
            "container `--device` for /dev/davinci0 (and each other card), "
            "/dev/davinci_manager, /dev/devmm_svm and /dev/hisi_hdc."
        )
    # One card is enough: a shared machine may keep the others from this user.
    for nodes in ([manager], cards):
        if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
            return (
                f"this user may not open {nodes[0]}. Join the group that owns it, "
                "usually HwHiAiUser; give a container `--group-add` for it."
            )
    return None
