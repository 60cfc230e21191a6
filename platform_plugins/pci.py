"""Finds cards on the PCI bus, which shows them even when their driver is missing."""

from pathlib import Path

DEVICES = Path("/sys/bus/pci/devices")

_DISPLAY_AND_ACCELERATOR_CLASSES = ("0x03", "0x12")


def has_card(vendor_id: int, ignored_driver: str | None = None) -> bool:
    return any(
        (card / "driver").resolve().name != ignored_driver for card in _cards(vendor_id)
    )


def device_ids(vendor_id: int) -> set[int]:
    """For a vendor whose display chips and accelerators are not all cards of ours."""
    return {int((card / "device").read_text(), 16) for card in _cards(vendor_id)}


def _cards(vendor_id: int) -> list[Path]:
    return [
        device
        for device in DEVICES.glob("*")
        if int((device / "vendor").read_text(), 16) == vendor_id
        and (device / "class").read_text().startswith(_DISPLAY_AND_ACCELERATOR_CLASSES)
    ]
