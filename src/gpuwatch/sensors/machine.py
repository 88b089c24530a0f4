"""One reading of the machine: GPUs of either vendor, their errors, and the processes on them."""

import math
import time
from collections.abc import Sequence, Set

from msgspec.structs import replace

from gpuwatch.model.gpu_faults import TOLD_BY_THEIR_LINES
from gpuwatch.model.gpus import GpuEvent
from gpuwatch.model.jobs import JobState
from gpuwatch.model.logs import GpuError
from gpuwatch.model.machine import MachineSettings, MachineState
from gpuwatch.sensors.gpus.amd import AmdSensor
from gpuwatch.sensors.gpus.nvidia import NvidiaSensor
from gpuwatch.sensors.gpus.reading import GpuReading
from gpuwatch.sensors.host import HostSensor
from gpuwatch.sensors.kernel_log import KernelLog
from gpuwatch.sensors.memory.growth import GrowthSensor
from gpuwatch.sensors.ports import PortSensor
from gpuwatch.sensors.processes import Membership, ProcessSensor
from gpuwatch.system import procfs

_SAME_XID = 5.0  # seconds within which NVML's event and a kernel line are taken for one Xid


class MachineSensor:
    def __init__(self, host: str, nvidia: NvidiaSensor, amd: AmdSensor, log: KernelLog) -> None:
        self._host, self._nvidia, self._amd, self._log = host, nvidia, amd, log
        self._ports, self._usage = PortSensor(), HostSensor()
        self._processes = ProcessSensor(self._ports.adapters_of)
        self._growth = GrowthSensor()
        self._logged_at: dict[int | None, float] = {}  # by Xid
        self.seconds: dict[str, float] = {}  # how long each source's last reading took

    def configure(self, settings: MachineSettings) -> None:
        self._nvidia.settings = settings

    def ask(self) -> None:
        """Start the driver's reading, which is then taken while the jobs are sampled."""
        self._nvidia.ask()

    def sample(self, jobs: Sequence[JobState], rising: Set[int], *, patient: bool) -> MachineState:
        """Reads the machine's state.

        `rising` holds the pids of the processes to search for growing lists, dicts and the like.
        """
        settings = self._nvidia.settings
        self._ports.sample(settings.slow_period)
        reading = _combined(self._nvidia.read(patient=patient), self._amd.read())
        began = time.monotonic()
        logged = [sign.event(at) for at, sign in self._log.read() if isinstance(sign, GpuError)]
        self.seconds = {"gpus": self._nvidia.seconds, "kernel-log": time.monotonic() - began}
        members: dict[int, Membership] = {}
        for job in sorted(jobs, key=lambda job: not job.solo):
            live = [rank for rank in job.ranks if rank.death is None]
            newest = (rank.collectives[-1].id + 1 for rank in live if rank.collectives)
            counted = len(live) > 1 and all(rank.recorder == "on" for rank in live)
            made = max(newest, default=0 if counted else None)
            own = {rank.pid: Membership(job.id, rank.rank, made) for rank in live}
            members |= {pid: own[rank.pid] for rank in live for pid in rank.children} | own
        on_gpus = {process.pid for gpu in reading.gpus for process in gpu.processes or ()}
        self._processes.sample(on_gpus, members, settings.sustained / 4)
        describe = self._processes.describe
        return MachineState(
            self._host,
            procfs.boot_id(),
            reading.source,
            tuple(
                replace(g, processes=g.processes and tuple(map(describe, g.processes)))
                for g in reading.gpus
            ),
            reading.driver,
            reading.broken,
            procfs.in_host_pid_namespace(),
            (*logged, *self._unlogged(reading.events, logged)),
            self._processes.uses,
            self._processes.shared_memory,
            reading.starting,
            self._ports.ports,
            self._usage.read(),
            self._log.source.state == "ok",
            self._nvidia.released,
            {rank.pid: rank.memory for job in jobs for rank in job.live if rank.memory},
            self._growth.sample(rising),
        )

    def _unlogged(self, events: Sequence[GpuEvent], logged: Sequence[GpuEvent]) -> list[GpuEvent]:
        """The driver's events, without those that a recent line of the kernel log already covers.

        For some Xids only the kernel's line says how grave the fault is, and the event adds
        nothing.
        """
        self._logged_at |= {e.xid: e.at for e in logged if e.xid in TOLD_BY_THEIR_LINES}
        return [e for e in events if e.at - self._logged_at.get(e.xid, -math.inf) > _SAME_XID]

    def close(self) -> None:
        self._nvidia.close()
        self._log.close()


def _combined(nvidia: GpuReading, amd: GpuReading | None) -> GpuReading:
    if amd is None:
        return nvidia
    if nvidia.source.state == "absent":
        return amd
    following = (replace(gpu, index=len(nvidia.gpus) + gpu.index) for gpu in amd.gpus)
    source = nvidia.source if nvidia.source.blind else amd.source
    return nvidia._replace(source=source, gpus=(*nvidia.gpus, *following))
