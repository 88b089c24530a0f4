"""Who holds how much of each GPU, and since when."""

from typing import NamedTuple

from gpuwatch.model.machine import MachineState
from gpuwatch.model.memory import Holder

# Seconds for which a GPU's processes are remembered, as they may be gone when a failure is
# reported.
_REMEMBERED = 60.0


class _Seen(NamedTuple):
    holder: Holder
    at: float
    taken_at: float | None
    taken: int  # the bytes that it held when first seen, or when its memory last doubled


class Holders:
    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], _Seen] = {}  # by pid and GPU
        self._has_read = False

    def update(self, state: MachineState, now: float) -> None:
        self._seen = {key: seen for key, seen in self._seen.items() if now - seen.at < _REMEMBERED}
        uses = {use.pid: use for use in state.processes}
        for gpu in state.gpus:
            for process in gpu.processes or ():
                held, use = process.memory_bytes or 0, uses.get(process.pid)
                name, age = (use.name, use.age) if use else (None, None)
                holder = Holder(process.pid, gpu.index, held, name, process.user, age=age)
                seen = self._seen.get(key := (process.pid, gpu.index))
                if seen is None or held > 2 * seen.taken:
                    seen = _Seen(holder, now, now if self._has_read else None, held)
                self._seen[key] = _Seen(holder, now, seen.taken_at, seen.taken)
        self._has_read |= any(gpu.processes is not None for gpu in state.gpus)

    def recent(self, now: float) -> tuple[Holder, ...]:
        return tuple(
            holder._replace(taken_ago=None if taken_at is None else now - taken_at)
            for holder, _, taken_at, _ in self._seen.values()
        )
