"""Tells a process that is loading its data or its model from one that leaks as it works."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from gpuwatch.model.machine import MachineState, ProcessUse

_BUSY = 5  # the GPU utilisation, in percent, from which a job counts as making steps
_READING = 64 << 10  # bytes a second, above which a process counts as reading data


@dataclass
class _Past:
    at: float
    read_bytes: int
    collectives: int | None
    read_at: float = -math.inf
    stepped_at: float = -math.inf


class Loading:
    """Tracks which processes are loading data or a model.

    A job counts as making steps when it makes a collective or uses its GPU, and can count as
    loading only while it makes none.
    """

    def __init__(self) -> None:
        self._past: dict[Hashable, _Past] = {}
        self._reading: set[int] = set()
        self._preparing: set[int] = set()

    def update(self, state: MachineState, now: float, recent: float) -> None:
        owners = {use.pid: use.job or use.pid for use in state.processes}
        loads = [
            (owners.get(process.pid), gpu.utilization_percent)
            for gpu in state.gpus
            for process in gpu.processes or ()
            if gpu.utilization_percent is not None
        ]
        on_gpu, busy = {owner for owner, _ in loads}, {o for o, load in loads if load >= _BUSY}
        self._past = {(u.pid, u.start): self._follow(u, now, recent) for u in state.processes}
        self._reading, self._preparing = set(), set()
        for use in state.processes:
            past, owner = self._past[use.pid, use.start], owners[use.pid]
            if owner in busy:
                past.stepped_at = now
            if now - past.stepped_at > recent and now - past.read_at < recent:
                self._reading.add(use.pid)
            elif past.stepped_at == -math.inf and (owner in on_gpu or use.collectives is not None):
                self._preparing.add(use.pid)

    def _follow(self, use: ProcessUse, now: float, recent: float) -> _Past:
        past = self._past.get((use.pid, use.start)) or _Past(now, use.read_bytes, use.collectives)
        if use.collectives != past.collectives and past.collectives is not None:
            past.stepped_at = now
        past.collectives = use.collectives
        if use.read_bytes - past.read_bytes > _READING * max(now - past.at, 1.0):
            past.read_at = now
        if past.read_at == now or now - past.at > recent:
            past.at, past.read_bytes = now, use.read_bytes
        return past

    def explains(self, pid: int, *, on_host: bool) -> bool:
        """Whether a process's memory grows because it is loading data, and so is no leak.

        Growth in host memory before the first step counts as loading even if nothing is read, as a
        job may generate its data.
        """
        return pid in self._reading or (on_host and pid in self._preparing)
