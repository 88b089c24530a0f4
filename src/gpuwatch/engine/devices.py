"""Adds to each rank's state what the machine's sensors read from its GPU and network adapters."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatch.model.gpu_modes import draws_much, mode_of
from gpuwatch.model.gpus import Gpu
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.machine import MachineState
from gpuwatch.model.memory import TorchMemory, gpu_under

_DRIVERS_OWN = 64 << 20  # bytes. Any process with a CUDA context holds more than this.


class RankDevices:
    def __init__(self) -> None:
        self._adapters: dict[int, tuple[str, ...]] = {}  # by pid, and kept after a rank's death
        self._modes: dict[int, RankState] = {}  # each rank's state on the previous tick, by pid

    def annotate(
        self, jobs: Sequence[JobState], machine: MachineState, now: float
    ) -> Sequence[JobState]:
        if not (machine.ports or machine.allocators or any(gpu.processes for gpu in machine.gpus)):
            return jobs
        uses = ((p.memory_bytes or 0, p.pid, gpu) for gpu in machine.gpus for p in gpu.computing)
        visible = {use.pid for use in machine.processes}
        gpus = {pid: gpu for _, pid, gpu in sorted(uses, key=lambda use: use[0]) if pid in visible}
        if not machine.sees_all_processes:
            gpus = {pid: _without_neighbours_load(gpu) for pid, gpu in gpus.items()}
        listed = self._adapters | {
            use.pid: use.adapters for use in machine.processes if use.adapters
        }
        self._adapters = {
            r.pid: listed[r.pid] for job in jobs for r in job.ranks if r.pid in listed
        }
        # Only a job that spans hosts puts traffic on the ports that it has open.
        users = Counter(
            name
            for job in jobs
            if job.spans_hosts
            for name in {name for rank in job.live for name in listed.get(rank.pid, ())}
        )
        rates: dict[str, int] = defaultdict(int)
        for port in machine.ports:
            rates[port.device] += port.bytes_per_second or 0

        def told(rank: RankState) -> RankState:
            adapters = listed.get(rank.pid, ())
            own = [rates[name] for name in adapters if users[name] == 1]
            traffic = sum(own) if own else None
            rank = replace(rank, adapters=adapters, traffic=traffic, gpu=gpus.get(rank.pid))
            if rank.memory:
                rank = replace(rank, memory=tuple(_placed(m, rank, machine) for m in rank.memory))
            return _with_mode(rank, self._modes.get(rank.pid), now)

        jobs = [replace(job, ranks=tuple(map(told, job.ranks))) for job in jobs]
        self._modes = {rank.pid: rank for job in jobs for rank in job.ranks}
        return jobs


def _placed(memory: TorchMemory, rank: RankState, machine: MachineState) -> TorchMemory:
    if (gpu := gpu_under(memory, rank.pid, machine.gpus)) is None:
        return memory
    return replace(memory, gpu=gpu.index, total_bytes=memory.total_bytes or gpu.memory_total_bytes)


def _with_mode(rank: RankState, before: RankState | None, now: float) -> RankState:
    mode = mode_of(rank.gpu)
    if mode == "spins" and draws_much(rank.gpu) and not rank.frames:
        mode = "works"  # with no Python frames, power is the only sign that the rank moves
    since = before.gpu_mode_since if before and before.gpu_mode == mode else now
    worked = now if mode == "works" else before.gpu_worked_at if before else None
    return replace(rank, gpu_mode=mode, gpu_mode_since=since, gpu_worked_at=worked)


def _without_neighbours_load(gpu: Gpu) -> Gpu:
    """Clears the utilisation of a GPU that another container uses too.

    NVML lists none of that container's processes, so only their memory shows that they are there.
    """
    listed = sum(process.memory_bytes or 0 for process in gpu.processes or ())
    shared = (gpu.memory_used_bytes or 0) - listed > _DRIVERS_OWN
    return replace(gpu, utilization_percent=None) if shared else gpu
