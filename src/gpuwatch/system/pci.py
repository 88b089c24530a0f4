"""What sysfs says of a PCI device, given its folder."""

import os

_ERROR_FILES = ("aer_dev_fatal", "aer_dev_nonfatal", "aer_dev_correctable")


def _last_number(device: str, name: str) -> int | None:
    try:
        with open(os.path.join(device, name), "rb") as file:
            return int(file.read().split()[-1])
    except (OSError, ValueError, IndexError):
        return None


def error_counts(device: str) -> dict[str, int]:
    """The device's totals of PCIe errors, by the name of the AER file that ends with each.

    The files are missing where the firmware handles errors.
    """
    return {name: n for name in _ERROR_FILES if (n := _last_number(device, name)) is not None}


def full_width(device: str) -> int | None:
    width = _last_number(device, "max_link_width")
    return width if width and width <= 32 else None  # a virtual bridge says 0 or 255
