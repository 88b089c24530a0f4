"""What a job's past adds to its state: how its GPUs have behaved, and where it rests."""

from collections.abc import Hashable

from msgspec.structs import replace

from gpuwatch.diagnosis.hangs import activity, rest
from gpuwatch.model.gpus import Gpu
from gpuwatch.model.jobs import GpuMode, JobState, RankState
from gpuwatch.model.obstacles import Blocker

_FULL, _NO_TRAFFIC, _SOME_WORK = 95, 1, 5  # percent
# The share of its limit that a GPU draws while a kernel only spins. A small card's is larger.
_IDLE_POWER, _SMALL_CARD, _SMALL_CARDS_POWER = 0.4, 100, 0.6
_FULL_POWER = 0.9  # only arithmetic draws this share, with or without memory traffic
_PLACES = 64


def draws_much(gpu: Gpu | None) -> bool:
    """More than most cards do while a kernel only spins. Some hung ones draw that much too."""
    if gpu is None or gpu.power_watts is None or not (limit := gpu.power_limit_watts):
        return False
    return gpu.power_watts > limit * (_SMALL_CARDS_POWER if limit < _SMALL_CARD else _IDLE_POWER)


def mode_of(gpu: Gpu | None) -> GpuMode | None:
    """None if the reading can't be put down to one process, or says neither."""
    if gpu is None or len(gpu.computing) != 1 or gpu.mig_instances:
        return None
    busy, traffic = gpu.utilization_percent, gpu.memory_utilization_percent
    if busy is None or busy < _SOME_WORK:
        return None if busy is None else "rests"
    if traffic is None or gpu.power_watts is None or not gpu.power_limit_watts:
        return None
    flat_out = gpu.power_watts >= _FULL_POWER * gpu.power_limit_watts
    if traffic > _NO_TRAFFIC or flat_out or (busy < _FULL and draws_much(gpu)):
        # A desktop's own drawing shows in these readings too.
        return "works" if len(gpu.processes or ()) == 1 or busy >= 50 else None
    return "spins" if busy >= _FULL else None


class Habits:
    def __init__(self) -> None:
        self._modes: dict[int, tuple[GpuMode | None, float, float | None]] = {}  # and last work
        self._waiting: dict[int, tuple[Hashable, float]] = {}  # where, and for how long so far
        self._places: set[Hashable] = set()
        self._serves = False

    def add_to(self, job: JobState, now: float, stall_after: float) -> JobState:
        if not any(rank.activity or rank.gpu for rank in job.ranks) and not self._waiting:
            return replace(job, serves=True) if self._serves else job
        job = replace(
            job, ranks=tuple(self._rank(rank, job, now, stall_after) for rank in job.ranks)
        )
        if not self._serves and all(activity.observed(r, now - 3) >= 0.4 for r in job.live):
            self._serves = bool(job.live) and rest.is_idle(job) and not rest.trains(job)
        return replace(job, serves=self._serves)

    def _rank(self, rank: RankState, job: JobState, now: float, stall_after: float) -> RankState:
        mode = mode_of(rank.gpu)
        if mode == "spins" and draws_much(rank.gpu) and not rank.frames:
            mode = "works"  # without Python's frames, nothing else would show that it moves
        before, since, worked = self._modes.get(rank.pid, (None, now, None))
        since, worked = since if mode == before else now, now if mode == "works" else worked
        self._modes[rank.pid] = mode, since, worked
        rests = self._learn(rank, job, now, stall_after)
        return replace(rank, gpu_mode=mode, gpu_mode_since=since, gpu_worked_at=worked, rests=rests)

    def _learn(self, rank: RankState, job: JobState, now: float, stall_after: float) -> bool:
        """A resting place is one where it began, or has come back from after a long wait."""
        place, (last, lasted) = (rank.pid, rank.frames), self._waiting.pop(rank.pid, (None, 0.0))
        came_back = (activity.last_collective(rank) or 0.0) > now - stall_after or mode_of(
            rank.gpu
        ) == "works"
        if (
            last not in (None, place)
            and lasted >= stall_after
            and len(self._places) < _PLACES
            and came_back
        ):
            self._places.add(last)
        if not _awaits_input(rank) or rest.trains(job):
            return False
        self._waiting[rank.pid] = place, now - (activity.still_since(rank) or now)
        first = rank.obstacles[0]
        unowned = first.kind is Blocker.SIGNAL and first.holder is None
        began = unowned and bool(rank.groups) and rank.recorder == "on" and not rank.collectives
        return began or place in self._places


def _awaits_input(rank: RankState) -> bool:
    if (first := rank.obstacle) is None or first.writing or first.stage or rest.loads_data(rank):
        return False
    return first.kind in (Blocker.SIGNAL, Blocker.PIPE, Blocker.SOCKET) and rank.thrown is None
