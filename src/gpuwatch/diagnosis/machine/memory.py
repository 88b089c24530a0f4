"""Memory that is running out, and memory that nobody should be holding."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise

from gpuwatch.diagnosis.machine.persistence import Persistence
from gpuwatch.model.gpus import Gpu
from gpuwatch.model.kinds import Kind
from gpuwatch.model.machine import MachineState, MachineVerdict, ProcessUse, Trouble

_NEARLY_GONE = 0.9
_SHM_FULL, _SHM_EASED = 0.9, 0.8


class MemoryDiagnosis:
    def __init__(self, sustained: float) -> None:
        self._sustained = sustained
        self._levels: dict[str, deque[tuple[float, int]]] = defaultdict(deque)
        self._pressed_until: dict[str, float] = {}
        self.full_shm: set[int] = set()
        self.unowned = Persistence(sustained)
        self.orphaned = Persistence(sustained / 2)  # a launcher's last ranks may still be exiting

    def configure(self, sustained: float) -> None:
        self._sustained = self.unowned.after = sustained
        self.orphaned.after = sustained / 2

    def diagnose(
        self, state: MachineState, now: float, leaks: Sequence[MachineVerdict]
    ) -> list[MachineVerdict]:
        leaking = {gpu.identity for leak in leaks for gpu in leak.gpus}
        gpus = [
            gpu
            for gpu in state.gpus
            if gpu.memory_total_bytes and gpu.memory_used_bytes is not None
        ]
        return [
            *(
                f
                for gpu in gpus
                if (f := self._pressure(state, gpu, now)) and gpu.identity not in leaking
            ),
            *self._unaccounted(state, gpus, now),
            *self._orphans(state, now),
            *self._shared(state),
        ]

    def _pressure(self, state: MachineState, gpu: Gpu, now: float) -> MachineVerdict | None:
        used, total, levels = (
            gpu.memory_used_bytes or 0,
            gpu.memory_total_bytes or 1,
            self._levels[gpu.identity],
        )
        if gpu.holds_page_cache:
            used = sum(process.memory_bytes or 0 for process in gpu.processes or ())
        if used < _NEARLY_GONE * total:
            levels.clear()
            self._pressed_until.pop(gpu.identity, None)
            return None
        levels.append((now, used))
        while len(levels) > 2 and now - levels[1][0] >= self._sustained:
            levels.popleft()
        if now - levels[0][0] >= self._sustained and len(levels) > 3:
            marks = [levels[part * (len(levels) - 1) // 3][1] for part in range(4)]
            rate = (used - levels[0][1]) / (now - levels[0][0])
            peak = max(level for _, level in levels)
            if (
                all(a < b for a, b in pairwise(marks))
                and used == peak
                and total - used < 1800 * rate
            ):
                self._pressed_until[gpu.identity] = now + self._sustained
        if now > self._pressed_until.get(gpu.identity, -1.0):
            return None
        largest = max(gpu.processes or (), key=lambda p: p.memory_bytes or 0, default=None)
        return MachineVerdict(
            *(Trouble.MEMORY_NEARLY_GONE, Kind.MEMORY_PRESSURE),
            f"pressure:{state.boot}:{gpu.identity}",
            gpu=gpu,
            gpus=(gpu,),
            processes=[ProcessUse(largest.pid, 0, "", largest.user, largest.job)]
            if largest
            else (),
            window=2 * self._sustained,
            amount=total - used,
            total=total,
        )

    def _unaccounted(
        self, state: MachineState, gpus: Sequence[Gpu], now: float
    ) -> Iterator[MachineVerdict]:
        gaps = {gpu.identity: _gap(gpu) for gpu in gpus if state.sees_all_processes}
        steady = self.unowned.update((identity for identity, gap in gaps.items() if gap), now)
        for gpu in gpus:
            if gpu.identity in steady and gaps.get(gpu.identity):
                yield MachineVerdict(
                    *(Trouble.MEMORY_UNACCOUNTED, Kind.MEMORY_PRESSURE),
                    f"unowned:{state.boot}:{gpu.identity}",
                    scope="node",
                    gpu=gpu,
                    gpus=(gpu,),
                    amount=gaps[gpu.identity],
                    window=self.unowned.window,
                )

    def _orphans(self, state: MachineState, now: float) -> Iterator[MachineVerdict]:
        holders = {process.pid for gpu in state.gpus for process in gpu.processes or ()}
        suspects = [use for use in state.processes if use.orphaned and use.pid in holders]
        steady = self.orphaned.update(((use.pid, use.start) for use in suspects), now)
        alike = defaultdict(list)
        for use in suspects:
            if (use.pid, use.start) in steady:
                alike[use.user, use.name].append(use)
        for (user, name), uses in alike.items():
            pids = sorted(use.pid for use in uses)
            gpus = tuple(g for g in state.gpus if any(p.pid in pids for p in g.processes or ()))
            held = sum(
                p.memory_bytes or 0 for g in gpus for p in g.processes or () if p.pid in pids
            )
            key = f"orphan:{state.boot}:{user}:{name}"
            yield MachineVerdict(
                Trouble.ORPHANED,
                Kind.ORPHAN,
                key,
                gpus=gpus,
                processes=uses,
                amount=held,
                window=self.orphaned.window,
            )

    def _shared(self, state: MachineState) -> Iterator[MachineVerdict]:
        full = [
            shm
            for shm in state.shared_memory
            if shm.used_bytes
            > shm.total_bytes * (_SHM_EASED if shm.device in self.full_shm else _SHM_FULL)
        ]
        self.full_shm -= {shm.device for shm in state.shared_memory}
        self.full_shm |= {shm.device for shm in full}
        for shm in full:
            yield MachineVerdict(
                *(Trouble.SHM_FULL, Kind.SHM_FULL, f"shm:{state.boot}:{shm.device}"),
                processes=[shm.process],
                amount=shm.used_bytes,
                total=shm.total_bytes,
            )


def _gap(gpu: Gpu) -> int:
    """Memory that no process holds, if it is more than contexts and the driver explain."""
    if (
        gpu.processes is None
        or gpu.mig_instances
        or any(p.memory_bytes is None for p in gpu.processes)
    ):
        return 0
    if gpu.vendor != "nvidia" or gpu.holds_page_cache:
        # AMD's kfd lists only compute processes, so memory that others hold would look unowned.
        return 0
    gap = (gpu.memory_used_bytes or 0) - sum(p.memory_bytes or 0 for p in gpu.processes)
    allowed = (gpu.memory_total_bytes or 0) * (0.5 if gpu.processes else 0.1)
    return gap if gap > max(allowed, 1 << 30) else 0
