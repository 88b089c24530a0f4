"""Processes that hold a GPU's memory, and have given it no work for a long time."""

from collections import defaultdict

from gpuwatch.model.kinds import Kind
from gpuwatch.model.machine import MachineState, MachineVerdict, ProcessUse, Trouble

# An idle process is reported after an hour, or after 360 * `sustained` if that is less.
_LONG, _TIMES_SUSTAINED = 3600.0, 360


class Idleness:
    def __init__(self) -> None:
        # When each process was first seen idle, by pid and start time.
        self._since: dict[tuple[int, int], float] = {}

    def diagnose(self, state: MachineState, now: float, sustained: float) -> list[MachineVerdict]:
        if not any(gpu.processes for gpu in state.gpus):
            self._since = {}
            return []
        uses = {use.pid: use for use in state.processes}
        held, worked = defaultdict(list), set()
        for gpu in state.gpus:
            for process in gpu.computing:
                if (use := uses.get(process.pid)) is not None and not use.orphaned:
                    owner = use.job or f"{use.pid}-{use.start}"
                    held[owner].append((use, gpu, process.memory_bytes or 0))
                    # If the driver gives no utilisation per process, any work on the GPU may be
                    # this process's.
                    if gpu.utilization_percent != 0 and process.utilization_percent != 0:
                        worked.add(owner)
        known, self._since, found = self._since, {}, []
        after = min(_LONG, _TIMES_SUSTAINED * sustained)
        for owner in held.keys() - worked:
            own: list[ProcessUse] = [use for use, _, _ in held[owner]]
            self._since |= {(u.pid, u.start): known.get((u.pid, u.start), now) for u in own}
            if (idle := now - max(self._since[use.pid, use.start] for use in own)) >= after:
                found.append(
                    MachineVerdict(
                        *(Trouble.IDLE, Kind.IDLE_GPU, f"idle:{state.boot}:{owner}", "info"),
                        gpus=tuple({gpu.identity: gpu for _, gpu, _ in held[owner]}.values()),
                        processes=own,
                        amount=sum(amount for _, _, amount in held[owner]),
                        lasted=idle,
                        window=after,
                    )
                )
        return found
