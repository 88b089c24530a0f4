"""From the state of jobs to a snapshot's tables, and back."""

import functools
import heapq
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from gpuwatch.formats.snapshots import schema as stored
from gpuwatch.model import streams
from gpuwatch.model.collectives import Collective
from gpuwatch.model.jobs import Activity, Call, Death, JobState, RankState
from gpuwatch.model.pace import Pace
from gpuwatch.model.stacks import Frame, ProcessStack, ThreadStack

T = TypeVar("T")
# The time at which every unpacked snapshot is taken to have been made; not 0, which would read as
# "never".
NOW = 1e6
# How many entries are kept: the last _TAIL, and _AROUND on each side of the first unfinished entry.
_TAIL, _AROUND = 48, 24
# The last _DENSE activity samples are all kept, and one in _SPARSE of the earlier ones.
_DENSE, _SPARSE = 40, 30


class Packer:
    def __init__(self, now: float) -> None:
        self._now = now
        self.frames: dict[Frame, int] = {}
        self.calls: dict[stored.CallShape, int] = {}
        self.groups: dict[stored.Group, int] = {}

    def job(self, job: JobState, stacks: Sequence[ProcessStack], pace: Pace) -> stored.JobPart:
        origin = job.origin
        return stored.JobPart(
            job.id,
            job.name,
            job.command,
            job.user,
            job.world_size,
            tuple(self._rank(rank, stacks) for rank in job.ranks),
            origin.address,
            origin.run,
            origin.slurm_job,
            origin.slurm_nodes,
            None if job.spawning_at is None else self._age(job.spawning_at),
            pace,
            job.bare,
            job.was_idle,
            tuple(self._rank(parent, stacks) for parent in job.parents),
        )

    def _age(self, at: float) -> float:
        return round(self._now - at, 3)

    def _rank(self, rank: RankState, stacks: Sequence[ProcessStack]) -> stored.Rank:
        groups = (stored.Group(name, _runs(ranks)) for name, ranks in rank.groups.items())
        samples = (*rank.activity[:-_DENSE:_SPARSE], *rank.activity[-_DENSE:])
        entries = _worth_keeping(rank)
        return stored.Rank(
            rank.rank,
            rank.pid,
            rank.state,
            rank.recorder,
            rank.readable,
            tuple(_place(self.groups, group) for group in groups),
            tuple(
                (entry.id, self._call(entry), entry.seq, self._age(entry.at), entry.done)
                for entry in entries
            ),
            {group: self._age(at) for group, at in rank.completed_at.items()},
            tuple(
                (
                    self._age(s.at),
                    round(s.cpu, 2),
                    s.io,
                    round(s.transport_cpu, 2),
                    s.wakeups,
                    s.runnable,
                    s.place & 0xFFFFFFFF,
                )
                for s in samples
            ),
            self._threads(rank.threads),
            msgspec.convert(rank.call, stored.StackCall | None, from_attributes=True),
            tuple(
                stored.Process(stack.pid, self._threads(stack.threads), stack.note)
                for stack in stacks
                if stack.pid == rank.pid or (stack.child and stack.pid in rank.children)
            ),
            rank.rate,
            (self._age(rank.death.at), rank.death.code) if rank.death else None,
            rank.transfers,
            {i: e.ordinal for i, e in enumerate(entries) if e.ordinal and (e.piece or not e.done)},
            rank.sees_completions,
            rank.on_gpu,
            None if rank.frozen_since is None else self._age(rank.frozen_since),
            rank.awaits_gpu,
            rank.obstacles,
            rank.thrown,
            rank.adapters,
            rank.traffic,
            (rank.gpu_mode, self._age(rank.gpu_mode_since or 0.0)) if rank.gpu_mode else None,
            None if rank.gpu_worked_at is None else self._age(rank.gpu_worked_at),
            communicators=rank.communicators,
            role=rank.role,
            has_optimizer=rank.has_optimizer,
            stopped_alone=rank.stopped_alone,
            pod=rank.pod,
            awaits_input=rank.awaits_input,
            executable=rank.executable,
            served_ago=rank.served_ago,
        )

    def _frames(self, frames: Iterable[Frame]) -> tuple[int, ...]:
        return tuple(_place(self.frames, frame) for frame in frames)

    def _threads(self, threads: Iterable[ThreadStack]) -> tuple[stored.Thread, ...]:
        return tuple(
            stored.Thread(t.tid, self._frames(t.frames), t.name, t.holds_gil) for t in threads
        )

    def _call(self, c: Collective) -> int:
        shape = stored.CallShape(
            *(c.backend, c.group, c.op, self._frames(c.frames), c.timeout),
            *(c.inputs, c.outputs, c.dtypes),
            *(c.p2p, c.piece, c.peer),
            overlaps=c.overlaps,
            batched=c.batched,
            started=c.started,
            module=c.module,
        )
        return _place(self.calls, shape)


def _place(table: dict[T, int], item: T) -> int:
    return table.setdefault(item, len(table))


@functools.lru_cache(64)
def _runs(ranks: tuple[int, ...]) -> tuple[tuple[int, int, int], ...]:
    runs: list[tuple[int, int, int]] = []
    for rank in ranks:
        first, number, step = runs[-1] if runs else (rank, 0, 1)
        if number == 1 and rank != first:
            runs[-1] = first, 2, rank - first
        elif number > 1 and rank == first + number * step:
            runs[-1] = first, number + 1, step
        else:
            runs.append((rank, 1, 1))
    return tuple(runs)


def _worth_keeping(rank: RankState) -> list[Collective]:
    entries = rank.collectives
    kept = set(range(len(entries))[-_TAIL:])
    last: dict[object, int] = {}
    unfinished: dict[object, int] = {}
    for index, entry in enumerate(entries):
        last[entry.backend, entry.group, entry.p2p] = index
        if not entry.done:
            unfinished.setdefault((entry.backend, entry.group), index)
    kept |= {*last.values(), *unfinished.values()}
    fronts = streams.fronts(streams.queue(rank))
    needed = {id(entry) for launch in fronts for entry in (launch.entry, *launch.transfers)}
    kept |= {index for index, entry in enumerate(entries) if id(entry) in needed}
    if (first := min(unfinished.values(), default=None)) is not None:
        kept |= set(range(max(0, first - _AROUND), min(len(entries), first + _AROUND)))
    # The entries around the two longest pauses are kept, as they show how slow the job's steps
    # usually are.
    pauses = (i for i in range(1, len(entries)) if entries[i].id == entries[i - 1].id + 1)
    for index in heapq.nlargest(2, pauses, key=lambda i: entries[i].at - entries[i - 1].at):
        kept |= {index - 1, index}
    return [entries[index] for index in sorted(kept)]


@functools.lru_cache(4096)  # so that thousands of hosts share one copy of the world's members
def _members(runs: tuple[tuple[int, int, int], ...]) -> tuple[int, ...]:
    return tuple(r for first, n, step in runs for r in range(first, first + n * step, step))


class Unpacker:
    def __init__(self, snapshot: stored.Snapshot) -> None:
        self._snapshot = snapshot
        self._frames = functools.cache(lambda places: tuple(snapshot.frames[p] for p in places))
        blank: dict[str, Any] = {"id": 0, "seq": 0, "at": 0.0, "done": False}
        self._calls = [
            Collective(**{**asdict(call), **blank, "frames": self._frames(call.frames)})
            for call in snapshot.calls
        ]

    def rank(self, rank: stored.Rank) -> RankState:
        collectives = [
            replace(self._calls[place], id=number, seq=seq, at=NOW - age, done=done)
            for number, place, seq, age, done in rank.entries
        ]
        for index, ordinal in rank.ordinals.items():
            if index < len(collectives):
                collectives[index] = replace(collectives[index], ordinal=ordinal)
        groups = (self._snapshot.groups[place] for place in rank.groups)
        return RankState(
            rank.rank,
            rank.pid,
            self._snapshot.host,
            state=rank.state,
            readable=rank.readable,
            recorder=rank.recorder,
            collectives=tuple(collectives),
            groups={group.name: _members(group.runs) for group in groups},
            completed_at={group: NOW - age for group, age in rank.completed.items()},
            threads=self._threads(rank.threads),
            call=msgspec.convert(rank.call, Call, from_attributes=True) if rank.call else None,
            activity=tuple(Activity(NOW - sample[0], *sample[1:]) for sample in rank.activity),
            rate=rank.rate,
            death=rank.ended and Death(rank.pid, NOW - rank.ended[0], rank.ended[1]),
            transfers=rank.transfers,
            sees_completions=rank.sees_completions,
            on_gpu=rank.on_gpu,
            frozen_since=None if rank.frozen is None else NOW - rank.frozen,
            awaits_gpu=rank.awaits_gpu,
            obstacles=tuple(
                replace(link, for_requests=True)
                if rank.rests or link.stage == "listening"
                else link
                for link in rank.obstacles
            ),
            thrown=rank.thrown,
            adapters=rank.adapters,
            traffic=rank.traffic,
            gpu_mode=rank.gpu_mode[0] if rank.gpu_mode else None,
            gpu_mode_since=NOW - rank.gpu_mode[1] if rank.gpu_mode else None,
            gpu_worked_at=None if rank.gpu_worked is None else NOW - rank.gpu_worked,
            role=rank.role,
            has_optimizer=rank.has_optimizer,
            stopped_alone=rank.stopped_alone,
            communicators=rank.communicators,
            pod=rank.pod,
            awaits_input=rank.awaits_input,
            executable=rank.executable,
            served_ago=rank.served_ago,
        )

    def stacks(self, rank: stored.Rank) -> list[ProcessStack]:
        python_only = [stored.Process(rank.pid, rank.threads)] if rank.threads else []
        host = self._snapshot.host
        return [
            ProcessStack(
                rank.rank, p.pid, self._threads(p.threads), host, p.pid != rank.pid, p.note
            )
            for p in rank.stacks or python_only
        ]

    def _threads(self, threads: Iterable[stored.Thread]) -> tuple[ThreadStack, ...]:
        return tuple(
            ThreadStack(t.tid, t.name, False, t.holds_gil, self._frames(t.frames)) for t in threads
        )
