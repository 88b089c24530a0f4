"""AMD GPUs, from the amdgpu and kfd files in sysfs."""

import contextlib
import glob
import os

from gpuwatch.model.gpus import NO_READING, Gpu, GpuProcess
from gpuwatch.model.report import Source
from gpuwatch.sensors.gpus.reading import GpuReading
from gpuwatch.system import procfs
from gpuwatch.system.deadlines import Guard


def _text(pattern: str) -> str | None:
    """The text of the first matching file that can be read.

    During a GPU reset, reads fail with EBUSY or EPERM.
    """
    for path in sorted(glob.glob(pattern)):
        with contextlib.suppress(OSError):
            return procfs.read(path).decode(errors="replace").strip()
    return None


def _number(pattern: str) -> int | None:
    return int(text) if (text := _text(pattern)) and text.isdigit() else None


class AmdSensor:
    def __init__(self, timeout: float, sysfs: str = "/sys") -> None:
        self._sysfs, self._kfd = sysfs, f"{sysfs}/class/kfd/kfd"
        self._guard: Guard[str] = Guard(patience=0.05, deadline=0.25, stuck=timeout)
        self._gpus: tuple[Gpu, ...] | None = None

    def read(self) -> GpuReading | None:
        """A reading of the AMD GPUs, or None if there is no AMD compute driver or GPU."""
        if not os.path.isdir(self._kfd):
            return None
        self._guard.run({"amdgpu": self._refresh})
        if self._guard.stuck:
            remedy = "See dmesg for amdgpu errors."
            return GpuReading(
                Source("gpus", "timeout", "amdgpu's sysfs files give no answer", remedy)
            )
        if self._gpus is None:
            return GpuReading(Source("gpus", "failed", "waiting for the first reading"))
        if bad := [gpu for gpu in self._gpus if gpu.error]:
            detail = f"GPU {bad[0].index}: {bad[0].error}"
            return GpuReading(
                Source("gpus", "failed", detail, "See dmesg for amdgpu errors."), self._gpus
            )
        return GpuReading(Source("gpus", "ok"), self._gpus) if self._gpus else None

    def _refresh(self) -> None:
        gpus: list[Gpu] = []
        # ROCm numbers GPUs in the order of these nodes. A CPU's node has a gpu_id of 0.
        for node in sorted(glob.glob(f"{self._kfd}/topology/nodes/*"), key=lambda p: (len(p), p)):
            if gpu_id := _number(f"{node}/gpu_id"):
                lines = (_text(f"{node}/properties") or "").splitlines()
                minor = dict(line.partition(" ")[::2] for line in lines).get("drm_render_minor")
                gpus.append(
                    self._gpu(len(gpus), gpu_id, f"{self._sysfs}/class/drm/renderD{minor}/device")
                )
        self._gpus = tuple(gpus)

    def _gpu(self, index: int, gpu_id: int, device: str) -> Gpu:
        unique, total = _text(f"{device}/unique_id"), _number(f"{device}/mem_info_vram_total")
        # MI300 has no edge sensor (temp1), so its junction temperature (temp2) is used.
        millidegrees = _number(f"{device}/hwmon/hwmon*/temp[12]_input")
        microwatts = _number(f"{device}/hwmon/hwmon*/power1_[ai][vn]*")
        return Gpu(
            index,
            f"GPU-{unique}" if unique else None,
            _text(f"{device}/product_name") or "AMD GPU",
            vendor="amd",
            pci_address=os.path.basename(os.path.realpath(device))
            if os.path.islink(device)
            else None,
            memory_used_bytes=_number(f"{device}/mem_info_vram_used"),
            memory_total_bytes=total,
            utilization_percent=_number(f"{device}/gpu_busy_percent"),
            memory_utilization_percent=_number(f"{device}/mem_busy_percent"),
            temperature_celsius=None if millidegrees is None else millidegrees // 1000,
            power_watts=None if microwatts is None else microwatts / 1e6,
            processes=self._processes(gpu_id),
            error=NO_READING if total is None else None,
        )

    def _processes(self, gpu_id: int) -> tuple[GpuProcess, ...] | None:
        try:
            pids = sorted(int(name) for name in os.listdir(f"{self._kfd}/proc") if name.isdigit())
        except OSError:
            return None
        # A process has a file for every GPU, also for those that it does not use.
        used = ((pid, _number(f"{self._kfd}/proc/{pid}/vram_{gpu_id}")) for pid in pids)
        return tuple(GpuProcess(pid, amount) for pid, amount in used if amount)
