"""gpuwatch release."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence

from gpuwatch import config
from gpuwatch.cli import output
from gpuwatch.model.errors import UserError
from gpuwatch.model.gpus import Gpu
from gpuwatch.model.incidents import Selection
from gpuwatch.sensors.gpus.nvidia import PROBE
from gpuwatch.service import archive
from gpuwatch.service.protocol import MAX_LISTED
from gpuwatch.system import descriptors, procfs, release

_LONGEST_WAIT = 12.0  # seconds for the probes to exit. A daemon's ticks are at most 10 s apart.


def run_released(command: Sequence[str]) -> int:
    path = config.release_paths()[0]
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(release.requested(path))
        except BlockingIOError:
            raise UserError("another `gpuwatch release` is running; wait for it to end") from None
        except OSError as error:
            raise UserError(f"can't write {path}: {error.strerror}. Run it as root.") from None
        deadline = time.monotonic() + _LONGEST_WAIT
        while any(map(_is_probe, procfs.pids())) and time.monotonic() < deadline:
            time.sleep(0.05)
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command to deal with
        try:
            code = subprocess.call(command)
        except OSError as error:
            output.say(f"can't run {command[0]}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        if code and (holders := ", ".join(filter(None, map(_as_holder, procfs.pids())))):
            output.say(f"these still have a GPU open, and may need to be stopped: {holders}")
        if code == 0:
            _acknowledge_repairs(command)
        return code if code >= 0 else 128 - code


def _acknowledge_repairs(command: Sequence[str]) -> None:
    """If the command reset GPUs, acknowledges their incidents that were waiting for a repair.

    Older drivers do not show that a GPU has been reset, so its Xid would otherwise stay open.
    """
    if os.path.basename(command[0]) != "nvidia-smi" or {"-r", "--gpu-reset"}.isdisjoint(command):
        return
    chosen = re.search(r" (?:-i|--id)[ =](\S+)", " ".join(command))
    # nvidia-smi also takes a PCI address with a domain of eight digits, or with no domain.
    wanted = [name.lower().removeprefix("0000") for name in chosen[1].split(",")] if chosen else []

    def was_reset(gpu: Gpu) -> bool:
        names = {str(gpu.index), (gpu.uuid or "").lower()}
        return any(n in names or (":" in n and gpu.identity.endswith(n)) for n in wanted)

    with contextlib.suppress(UserError):  # the command's own exit status still stands
        for incident in archive.recent(MAX_LISTED, Selection(time.time()), whole=True):
            repaired = not wanted or (incident.gpus and all(map(was_reset, incident.gpus)))
            if incident.event and incident.awaits_repair and incident.counts and repaired:
                archive.acknowledge(incident.id)
                output.say(f"the reset resolves incident {incident.id}: {incident.summary}")


def _is_probe(pid: int) -> bool:
    """Whether the process is an NVML probe that will obey this user's request for release."""
    try:
        ours = os.geteuid() in (0, os.stat(f"/proc/{pid}").st_uid)
        return ours and PROBE in procfs.arguments(pid)[:4]
    except OSError:
        return False


def _as_holder(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        if any(each.link.startswith("/dev/nvidia") for each in descriptors.descriptors(pid)):
            return f"{procfs.stat(pid).name} (pid {pid})"
    return None
