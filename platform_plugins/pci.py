"""Finds cards on the PCI bus, which shows them even when their driver is missing."""

from pathlib import Path

DEVICES = Path("/sys/bus/pci/devices")

_DISPLAY_AND_ACCELERATOR_CLASSES = ("0x03", "0x12")


def has_card(vendor_id: int, ignored_driver: str | None = None) -> bool:
    return any(
        int((device / "vendor").read_text(), 16) == vendor_id
        and (device / "class").read_text().startswith(_DISPLAY_AND_ACCELERATOR_CLASSES)
        and (device / "driver").resolve().name != ignored_driver
        for device in DEVICES.glob("*")
    )
