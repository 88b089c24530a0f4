"""Asks the NVML probe for readings, and never waits on it for long."""

import contextlib
import glob
import os
import select
import subprocess
import time

import msgspec
from msgspec.structs import replace

from gpuwatch.model.gpus import NO_READING, Gpu, GpuEvent
from gpuwatch.model.machine import MachineSettings
from gpuwatch.model.report import Source, SourceState
from gpuwatch.model.text import duration, signal_name
from gpuwatch.sensors.gpus.reading import GpuReading
from gpuwatch.system import procfs, release
from gpuwatch.system.helpers import helper_command

PROBE = "gpuwatch.sensors.gpus.probe"
_PATIENCE = 0.3  # seconds that a tick waits, once there is an earlier reading to show
_RETRY, _RETRY_ABSENT = 3.0, 60.0
_NO_PERMISSION, _NO_DRIVER, _NO_LIBRARY, _VERSION_MISMATCH = 4, 9, 12, 18
_INIT_FAILURES: dict[int, tuple[SourceState, str, str]] = {
    _NO_LIBRARY: (
        "failed",
        "an NVIDIA GPU is present, but libnvidia-ml.so.1 is not",
        "Install the NVIDIA driver. In a container, pass the GPUs in (--gpus all).",
    ),
    _NO_DRIVER: (
        "failed",
        "the NVIDIA driver is not loaded",
        "Run `modprobe nvidia`, and see dmesg if that fails.",
    ),
    _VERSION_MISMATCH: (
        "failed",
        "the NVIDIA library and the loaded driver are different versions",
        "The driver was upgraded while loaded: reboot, or stop all that uses the GPUs and run "
        "`gpuwatch release -- modprobe -r nvidia_uvm nvidia_drm nvidia_modeset nvidia` as root.",
    ),
    _NO_PERMISSION: (
        "denied",
        "no permission to use the NVIDIA driver",
        "Give this user access to /dev/nvidia* (often the video group, or the device cgroup).",
    ),
}
_STARTING = Source(
    "gpus",
    "failed",
    "the NVIDIA driver is still starting",
    "Without persistence mode that can take half a minute. Turn it on: run nvidia-persistenced, "
    "or `nvidia-smi -pm 1` as root.",
)
_RELEASED = Source("gpus", "failed", "the driver is closed while `gpuwatch release` runs")


class _Reply(msgspec.Struct):
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()
    xids: tuple[GpuEvent, ...] = ()
    error: int | None = None
    message: str | None = None
    replaced: bool = False  # the NVML library that the probe loaded has since been upgraded


def has_nvidia_device() -> bool:
    for device in glob.glob("/sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            vendor, kind = procfs.read(f"{device}/vendor"), procfs.read(f"{device}/class")
            if vendor.startswith(b"0x10de") and kind.startswith(b"0x03"):
                return True
    return False


class NvidiaSensor:
    """Runs the NVML probe process, and turns its replies into readings.

    Call it from one long-lived thread: the probe is killed when the thread that started it ends.
    """

    def __init__(self, settings: MachineSettings) -> None:
        self.settings = settings
        self._started = self.released = False
        self.seconds = 0.0  # how long the driver's last answer took, or has taken so far
        self._probe: subprocess.Popen[bytes] | None = None
        self._stuck: tuple[subprocess.Popen[bytes], float] | None = None
        self._asked_at: float | None = None
        self._received = b""
        self._retry_at = 0.0
        self._known: dict[int, Gpu] = {}
        self._reading: GpuReading | None = None

    def ask(self) -> None:
        """Start a reading, so that it is taken while the caller does other things."""
        absent = self._reading is not None and self._reading.source.state == "absent"
        self.released = not absent and release.is_requested(self.settings.release_paths)
        if self.released:
            self._end(0.0)
        busy = self._still_stuck() or self._asked_at is not None
        if busy or self.released or time.monotonic() < self._retry_at:
            return
        if self._probe is None:
            self._probe = subprocess.Popen(
                helper_command(PROBE),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        assert self._probe.stdin is not None
        self._asked_at = time.monotonic()
        with contextlib.suppress(OSError):  # a dead probe is noticed when the answer is read
            self._probe.stdin.write(b"%f\n" % self.settings.slow_period)

    def _still_stuck(self) -> bool:
        """Whether a probe that was told to end is still there. It is killed after a second.

        No new probe starts until the old one has gone, or stuck probes would pile up.
        """
        if self._stuck is not None:
            probe, since = self._stuck
            if probe.poll() is not None:
                self._stuck = None
            elif time.monotonic() - since > 1:
                probe.kill()
        return self._stuck is not None

    def read(self, *, patient: bool = False) -> GpuReading:
        """The newest reading. With `patient`, wait out the timeout for the first one."""
        self.ask()
        previous = self._reading._replace(events=()) if self._reading else None
        if self.released:
            previous = GpuReading(_RELEASED, self._blind())
        elif self._probe is not None and self._asked_at is not None:
            waits = self.settings.timeout if patient and previous is None else _PATIENCE
            line = self._receive(min(waits, self.settings.timeout))
            self.seconds = time.monotonic() - self._asked_at
            if line:
                self._asked_at = None
                previous = self._interpret(msgspec.json.decode(line, type=_Reply))
            else:
                previous = self._overdue(previous) if line is None else self._crashed()
        self._reading = previous
        waiting = Source("gpus", "failed", "waiting for the first reading")
        return previous or GpuReading(waiting, starting=True)

    def _overdue(self, previous: GpuReading | None) -> GpuReading | None:
        limits = self.settings
        limit = limits.timeout if self._started else max(limits.timeout, limits.start_timeout)
        if self.seconds >= limit:
            return self._timed_out(limit)
        # A fault that was found is still reported until the new probe shows that it is over.
        faulty = previous is not None and previous.source.blind and previous.source is not _RELEASED
        if self.seconds >= limits.timeout and not faulty:
            return GpuReading(_STARTING, self._blind(), starting=True)
        return previous

    def _receive(self, seconds: float) -> bytes | None:
        """The probe's next reply: empty if the probe has ended, and None if it is not ready."""
        assert self._probe is not None and self._probe.stdout is not None and self._asked_at
        poll = select.poll()
        poll.register(self._probe.stdout, select.POLLIN)
        while not self._received.endswith(b"\n"):
            if not poll.poll(max(0.0, self._asked_at + seconds - time.monotonic()) * 1000):
                return None
            if not (data := os.read(self._probe.stdout.fileno(), 1 << 16)):
                return b""
            self._received += data
            if self._received.startswith(b"\n"):
                self._received = self._received[1:]
                self._started, self._asked_at = True, time.monotonic()
        line, self._received = self._received, b""
        return line

    def _interpret(self, reply: _Reply) -> GpuReading:
        if reply.error is not None:
            return self._no_driver(reply.error, reply.message)
        # A lost GPU fails even its UUID call, so it is shown as it was last known.
        self._known |= {gpu.index: gpu for gpu in reply.gpus if gpu.error is None}
        gpus = tuple(self._unreadable(g.index, g.error) if g.error else g for g in reply.gpus)
        source = (
            Source("gpus", "ok") if gpus else Source("gpus", "absent", "this machine has no GPU")
        )
        if bad := [gpu for gpu in gpus if gpu.error]:
            detail = "; ".join(f"GPU {gpu.index}: {gpu.error}" for gpu in bad)
            denied = all(gpu.error == "denied" for gpu in bad)
            remedy = _INIT_FAILURES[_NO_PERMISSION][2] if denied else "See dmesg for its Xid."
            source = Source("gpus", "denied" if denied else "failed", detail, remedy)
            if not denied and time.monotonic() - self._retry_at > 10:
                self._end(0.0)  # a GPU that comes back is only seen by a new NVML session
        if reply.replaced:
            self._end(0.0)  # a probe that stayed would keep the old driver from being unloaded
        events = tuple(replace(event, at=time.monotonic()) for event in reply.xids)
        return GpuReading(source, gpus, reply.driver, events)

    def _unreadable(self, index: int, error: str) -> Gpu:
        last = self._known.get(index, Gpu(index))
        return replace(Gpu(index, last.uuid, last.name), pci_address=last.pci_address, error=error)

    def _no_driver(self, code: int, message: str | None) -> GpuReading:
        present = has_nvidia_device()
        if code == _NO_LIBRARY and not present:
            self._end(_RETRY_ABSENT)
            return GpuReading(Source("gpus", "absent", "this machine has no GPU"))
        self._end(_RETRY)
        other = f"NVML won't initialise: {message}", "See dmesg, and reload the driver or reboot."
        state, detail, remedy = _INIT_FAILURES.get(code, ("failed", *other))
        broken = code not in (_NO_LIBRARY, _NO_PERMISSION) and (code != _NO_DRIVER or present)
        return GpuReading(Source("gpus", state, detail, remedy), self._blind(), broken=broken)

    def _crashed(self) -> GpuReading:
        assert self._probe is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._probe.wait(0.2)
        code = self._probe.returncode or 0
        self._end(_RETRY)
        how = signal_name(-code) if code < 0 else f"status {code}"
        source = Source(
            "gpus", "failed", f"the NVML probe ended with {how}", "See dmesg for driver errors."
        )
        return GpuReading(source, self._blind())

    def _timed_out(self, limit: float) -> GpuReading:
        detail = (
            f"NVML {'gave no answer' if self._started else 'did not start'} in {duration(limit)}"
        )
        self._end(_RETRY)
        return GpuReading(
            Source("gpus", "timeout", detail, "See dmesg for driver errors."), self._blind()
        )

    def _blind(self) -> tuple[Gpu, ...]:
        return tuple(self._unreadable(index, NO_READING) for index in sorted(self._known))

    def _end(self, pause: float) -> None:
        if (probe := self._probe) is not None:
            probe.terminate()  # SIGKILL inside the driver can wedge it, so SIGTERM is tried first
            for pipe in (probe.stdin, probe.stdout):
                if pipe is not None:
                    pipe.close()
            self._stuck = probe, time.monotonic()
        self._probe, self._asked_at, self._received = None, None, b""
        self._started = False
        self._retry_at = time.monotonic() + pause

    def close(self) -> None:
        self._end(0.0)
        if self._stuck is not None:
            try:
                self._stuck[0].wait(0.2)
            except subprocess.TimeoutExpired:
                self._stuck[0].kill()
