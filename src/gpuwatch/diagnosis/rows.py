"""A job's ranks side by side, as findings and the Report list them."""

import functools
from collections.abc import Mapping

from gpuwatch.diagnosis.hangs import activity, requests
from gpuwatch.diagnosis.hangs.edges.calls import heads
from gpuwatch.model.collectives import Collective
from gpuwatch.model.hangs import Wait
from gpuwatch.model.incidents import STANDING_STILL, RankRow
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.obstacles import Blocker
from gpuwatch.model.stacks import user_frame
from gpuwatch.model.streams import name_of
from gpuwatch.model.text import exit_text

_WAITS = {Blocker.SLEEP: "sleeping", Blocker.SPIN: "spinning"}


def _pending(rank: RankState) -> Collective | None:
    """The rank's call in flight, unless the rank is asleep elsewhere and not waiting for it."""
    head = next(iter(heads(rank)), None)
    asleep = rank.state == "sleeping" and rank.call is None and rank.awaits_gpu is False
    return None if head and head.on_gpu and head.overlaps and asleep else head


def state_of(rank: RankState, now: float) -> str:
    """A short label for the state of a process that is not known to wait for another."""
    if (death := rank.death) is not None:
        return "gone" if death.code is None else exit_text(death.code)
    if not rank.readable:
        return "unreadable"
    if rank.state in ("stopped", "disk-sleep"):
        return rank.state
    if rank.call is not None and rank.call.kind == "teardown":
        return "exiting"
    if rank.activity and (rank.call is not None or rank.awaits_gpu or _pending(rank)):
        return "waiting"
    if len(rank.activity) < 2:
        return "running"
    if activity.working(rank, min(now - 2, rank.activity[-2].at)):
        return "working"
    return standing_state(rank)


def standing_state(rank: RankState) -> str:
    """The label for a process that does no work."""
    return _WAITS.get(rank.obstacle.kind, "blocked") if rank.obstacle else "sleeping"


def rows(
    job: JobState,
    now: float,
    waits: Mapping[int, Wait] | None = None,
    entries: Mapping[int, Collective] | None = None,
) -> tuple[RankRow, ...]:
    """One row for each of the job's processes.

    `entries` chooses the collective to show, by process index. By default a row shows the one that
    its process waits in.
    """

    @functools.cache
    def numbers(indexes: frozenset[int]) -> tuple[int, ...]:
        return tuple(sorted(n for i in indexes if (n := job.processes[i].rank) is not None))

    idle = functools.cache(lambda: requests.idle(job))
    result = []
    for index, rank in enumerate(job.processes):
        wait = (waits or {}).get(index)
        entry = (entries or {}).get(index) or (wait.entry if wait else _pending(rank))
        # A dead rank's last sampled stack may be long out of date, so only its recorder entries,
        # which are exact, are used.
        call = rank.call if entry is None and rank.death is None else None
        frame = rank.line(entry) if entry or rank.death is None else None
        if done := entry is None and call is None and bool(rank.collectives):
            entry = rank.last_collective or rank.collectives[-1]
            frame = frame or user_frame(entry.frames)
            # gloo also marks a failed call as done, so a dead rank may have died inside its last
            # call. That call counts as done only if some rank has made a later one.
            done = rank.death is None or _overtaken(job, entry)
        op = entry.op if entry else None
        if call is not None:
            direction = "from" if call.op == "recv" else "to"
            op = call.op if call.peer is None else f"{call.op} {direction} {call.peer}"
        elif wait and wait.launch and wait.launch.transfers and entry is wait.entry:
            entry, op = wait.launch.transfers[0], name_of(wait.launch)
        state = "waiting" if wait else state_of(rank, now)
        # A server's timers run code while it waits for requests, and that is not work.
        ticks = state == "working" and rank.has_served and not activity.busy(rank, now - 2)
        result.append(
            RankRow(
                rank.rank,
                rank.pid or None,
                rank.host or None,
                "idle" if (state in STANDING_STILL or ticks) and index in idle() else state,
                op,
                entry.seq if entry and not entry.p2p else None,
                entry.group if entry else None,
                entry.size if entry else None,
                frame,
                numbers(wait.on) if wait else (),
                done,
                rank.role,
                pod=rank.pod,
            )
        )
    return tuple(result)


def _overtaken(job: JobState, entry: Collective) -> bool:
    others = (other for rank in job.ranks for other in rank.collectives)
    return any(other.group == entry.group and other.seq > entry.seq for other in others)
