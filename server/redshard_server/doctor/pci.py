"""The GPUs on the PCI bus. deploy/environment.py asks too, before any package is installed."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

Vendor = Literal["AMD", "NVIDIA"]

_VENDORS: dict[str, Vendor] = {"0x1002": "AMD", "0x10de": "NVIDIA"}
_GPU_CLASSES = ("0x03", "0x12")  # Display controllers and processing accelerators.


def gpus_on_bus(root: Path) -> dict[str, Vendor]:
    """By address, whether or not a driver is loaded."""
    gpus = {}
    for device in sorted(root.glob("sys/bus/pci/devices/*")):
        with suppress(OSError):
            vendor = _VENDORS.get((device / "vendor").read_text().strip())
            if vendor and (device / "class").read_text().startswith(_GPU_CLASSES):
                gpus[device.name] = vendor
    return gpus
