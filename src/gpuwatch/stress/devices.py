"""Which devices a run uses, and when it must give them up."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpuwatch.model.errors import UserError
from gpuwatch.model.gpus import Gpu
from gpuwatch.model.machine import MachineState
from gpuwatch.stress.schedulers import is_in_allocation, scheduler
from gpuwatch.system import procfs

# The most memory (as a share) and utilisation (in percent) that an idle GPU may have. A process in
# another container shows only through these two readings. A GPU that drives a desktop is allowed
# more.
_IDLE, _DESKTOP = (0.05, 10), (0.4, 40)


class Devices(NamedTuple):
    gpus: tuple[Gpu, ...] = ()
    unavailable: str | None = None  # why nothing can run

    def __str__(self) -> str:
        if self.gpus:
            return "cuda:" + ",".join(str(gpu.index) for gpu in self.gpus)
        return "cuda" if self.unavailable else "cpu"

    def environment(self) -> dict[str, str]:
        # By UUID, as CUDA's numbering can differ from NVML's.
        visible = ",".join(gpu.uuid or str(gpu.index) for gpu in self.gpus)
        if any(gpu.vendor == "amd" for gpu in self.gpus):
            return {"ROCR_VISIBLE_DEVICES": visible}
        return {"CUDA_VISIBLE_DEVICES": visible}


def _named(gpu: Gpu, names: Sequence[str]) -> bool:
    return any(
        name == str(gpu.index) or (len(name) > 4 and (gpu.uuid or "").startswith(name))
        for name in names
    )


def _allotted(gpus: Sequence[Gpu]) -> list[Gpu]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [gpu for gpu in gpus if visible is None or _named(gpu, visible.split(","))]


def _is_idle(gpu: Gpu) -> bool:
    known = gpu.error is None and gpu.processes is not None and not gpu.mig_instances
    memory, busy = _DESKTOP if gpu.processes else _IDLE
    spare = (gpu.memory_used_bytes or 0) <= memory * (gpu.memory_total_bytes or 0)
    quiet = not gpu.computing and (gpu.utilization_percent or 0) < busy
    return known and quiet and (spare or gpu.holds_page_cache)


def idle(machine: MachineState, exclusive: Sequence[str], *, unattended: bool = False) -> Devices:
    """The idle GPUs.

    An `unattended` round avoids GPUs that a scheduler hands out, as a job that was given one may be
    just about to start. The GPUs named in `exclusive` may be used even so.
    """
    if machine.source.blind:
        return Devices(unavailable="the GPUs can't be read, so none is known to be idle")
    if not (gpus := _allotted(machine.gpus)):
        return Devices()
    if (owner := scheduler()) and (unattended or not is_in_allocation()):
        gpus = [gpu for gpu in gpus if _named(gpu, exclusive)]
        if not gpus:
            return Devices(unavailable=f"{owner} may have given any GPU to a job")
    # Using an exclusive-mode GPU would make a job that starts meanwhile fail.
    free = [
        g
        for g in gpus
        if _is_idle(g) and (g.compute_mode in (None, "default") or _named(g, exclusive))
    ]
    free = [gpu for gpu in free if gpu.vendor == gpus[0].vendor]  # one torch drives one vendor
    return Devices(tuple(free), None if free else "no GPU is idle")


def chosen(spec: str, gpus: Sequence[Gpu]) -> Devices:
    """The devices that `spec` names. It is "cpu", "cuda" or a list such as "cuda:0,1"."""
    if spec == "cpu":
        return Devices()
    if not re.fullmatch(r"cuda(:\d+(,\d+)*)?", spec):
        raise UserError(f"--device {spec!r} is not cpu, cuda or a list such as cuda:0,1")
    if spec == "cuda":
        wanted = _allotted(gpus)
    else:
        indexes = {int(index) for index in spec[5:].split(",")}
        if missing := indexes - {gpu.index for gpu in gpus}:
            raise UserError(f"there is no GPU {min(missing)} on this machine")
        wanted = [gpu for gpu in gpus if gpu.index in indexes]
    if not wanted:
        raise UserError("there is no GPU on this machine; use --device cpu")
    return Devices(tuple(wanted))


def intruded(devices: Devices, gpus: Sequence[Gpu], own_processes: int) -> bool:
    """Whether someone else's process has appeared on these devices."""
    uuids = {gpu.uuid for gpu in devices.gpus}
    pids = {p.pid for gpu in gpus if gpu.uuid in uuids for p in gpu.computing}
    lineages = [procfs.ancestors(pid) for pid in pids]
    # In a container, NVML gives the host's pids, which can't be looked up here. So another job is
    # on the GPU if there are more such pids than our own stress trials have processes.
    unknown = sum(not lineage for lineage in lineages)
    return unknown > own_processes or any(chain and os.getpid() not in chain for chain in lineages)
