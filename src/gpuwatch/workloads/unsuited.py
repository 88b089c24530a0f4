"""Recognises errors which mean that this Python's libraries can't use otherwise sound GPUs."""

import os
import re
import sys

_MESSAGES = re.compile(
    r"driver on your system is too old|Found no NVIDIA driver|not compiled with CUDA"
    r"|No (CUDA|HIP) GPUs are available|no kernel image is available|invalid device function"
    r"|driver version is insufficient|unsupported display driver"
    r"|forward compatibility was attempted|compiled with an unsupported toolchain"
    r"|cudaError(NoDevice|InsufficientDriver)"
)


def why_unsuited(error: Exception) -> str | None:
    """If the error means that this torch can't use the GPU, the reason and the remedy.

    Such an error is no fault of the GPU, which NVML has found sound.
    """
    text = str(error)
    if "CUDA unknown error" in text and not os.path.exists("/dev/nvidia-uvm"):
        return "/dev/nvidia-uvm is missing: run `nvidia-modprobe -u -c 0` as root"
    if (match := _MESSAGES.search(text)) is None:
        return None
    return (
        f"the libraries of {sys.executable} can't use this driver or GPU ({match[0]}): "
        "install builds that suit them, or set stress.python"
    )
