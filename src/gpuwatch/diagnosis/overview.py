"""Summarises a job for the Report: its state, its ranks and their recent collectives."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpuwatch.diagnosis.hangs import activity, requests
from gpuwatch.diagnosis.hangs.sampled import is_muted, is_suspended
from gpuwatch.diagnosis.rows import rows as rows_of
from gpuwatch.model.collectives import Collective, signature
from gpuwatch.model.frames import has_a_request
from gpuwatch.model.hangs import HangSettings, Wait
from gpuwatch.model.incidents import Finding, RankRow
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.report import Job, Trail

# How many recent calls are shown, and how many of them may come after a rank's current call.
_TRAIL, _AHEAD = 24, 3
_GROUPS = 4
_SEARCHED = 32  # how many recorder entries of each rank are searched while nothing is wrong


def overview(
    job: JobState,
    finding: Finding | None,
    now: float,
    settings: HangSettings,
    waits: Mapping[int, Wait] | None = None,
) -> Job:
    live = job.live
    goes_on = bool(live) and (job.bare or job.solo)  # such a job can outlive one of its processes
    if finding is not None and not finding.event:
        state = "slow" if finding.kind is Kind.SLOW_RANK else "hung"
        if finding.kind is Kind.COLLECTIVE_MISMATCH and finding.waited_seconds is None:
            state = "mismatched"
    elif any(rank.death and rank.death.code for rank in job.ranks) and not goes_on:
        state = "failed"
    elif not live:
        state = "ended"
    elif is_suspended(job):
        state = "suspended"
    elif _is_idle(job, now):
        state = "idle"
    else:
        state = "running"
    newest = [at for rank in job.ranks if (at := activity.last_collective(rank)) is not None]
    rates = [rank.rate for rank in live if rank.rate is not None]
    rows = finding.ranks if finding and state in ("slow", "hung") else rows_of(job, now, waits)
    if finding is not None and finding.ranks:
        recent = trails(job, finding.ranks, {culprit.pid for culprit in finding.culprits})
    else:
        recent = trails(job, rows, searched=_SEARCHED)
    return Job(
        job.id,
        job.name,
        job.command,
        job.user,
        job.world_size,
        state,
        _with_memory(rows, job),
        round(max(rates), 1) if rates else None,
        round(max(0.0, now - max(newest)), 1) if newest else None,
        recent,
        muted=is_muted(job, settings),
        stuck=state == "hung" and finding is not None and _is_sure(finding),
    )


def _with_memory(rows: Sequence[RankRow], job: JobState) -> tuple[RankRow, ...]:
    known = {rank.pid: rank.memory for rank in job.live if rank.memory}
    return tuple(
        replace(
            row,
            allocated_bytes=sum(each.allocated_bytes for each in memory),
            reserved_bytes=sum(each.reserved_bytes for each in memory),
            peak_allocated_bytes=sum(each.peak_allocated_bytes for each in memory),
            memory=memory,
        )
        if (memory := known.get(row.pid or 0))
        else row
        for row in rows
    )


def _is_sure(hang: Finding) -> bool:
    return not hang.unseen and (hang.severity == "critical" or not hang.could_be_work)


def _is_idle(job: JobState, now: float) -> bool:
    """Whether the job is shown as idle. One that is between two requests of a burst is running."""
    if job.bare and all(r.gpu_mode == "rests" and not has_a_request(r.frames) for r in job.live):
        return not any(activity.working(r, now - 12) for r in job.live) or requests.is_idle(job)
    quiet = (now - (activity.last_collective(r) or 0.0) > 1 for r in job.live if r.activity)
    return all(quiet) and requests.is_idle(job)


def trails(
    job: JobState,
    rows: Sequence[RankRow],
    culprits: Collection[int | None] = (),
    searched: int | None = None,
) -> tuple[Trail, ...]:
    """The recent collectives up to the calls in `rows`, for the first few process groups there."""
    ends = _ends(rows, culprits)
    found: dict[str, dict[int, list[Collective]]] = {group: defaultdict(list) for group in ends}
    for rank in job.ranks:
        for entry in rank.collectives[-searched:] if searched else rank.collectives:
            if entry.group in ends and not entry.p2p and not entry.piece:
                found[entry.group][rank.pid].append(entry)
    return tuple(trail for group in ends for trail in _in_group(group, ends[group], found[group]))


def _ends(rows: Sequence[RankRow], culprits: Collection[int | None]) -> dict[str, int]:
    """For each process group, the sequence number of the last call to show.

    NCCL ranks enqueue far ahead, so the trail ends soon after the call that the ranks wait in.
    """
    ends: dict[str, int] = {}
    for row in sorted(rows, key=lambda row: (row.done, row.pid not in culprits)):
        if row.group is not None and row.seq and (row.group in ends or len(ends) < _GROUPS):
            ends[row.group] = max(ends.get(row.group, 0), row.seq + _AHEAD)
    return ends


def _in_group(group: str, end: int, by_pid: Mapping[int, list[Collective]]) -> Iterator[Trail]:
    if not by_pid:
        return
    # A group can use both gloo and NCCL, and each numbers its calls separately, so only one backend
    # is shown.
    everything = (entry for entries in by_pid.values() for entry in entries)
    backend = max(everything, key=lambda entry: (not entry.done, entry.at)).backend
    numbered = {
        pid: {entry.seq: entry for entry in entries if entry.backend == backend}
        for pid, entries in by_pid.items()
    }
    end = min(end, max(max(entries, default=0) for entries in numbered.values()))
    first = max(1, end - _TRAIL + 1)
    labels: dict[object, str] = {}

    def label(entry: Collective) -> str:
        if (key := (entry.op, entry.inputs, entry.outputs, entry.dtypes)) not in labels:
            op, elements, dtype = signature(entry)
            size = dtype if elements is None else f"{elements} x {dtype}"
            labels[key] = f"{op} {size}" if size else op
        return labels[key]

    alike = defaultdict(list)
    for pid, entries in numbered.items():
        window = [entries.get(seq) for seq in range(first, min(end, max(entries, default=0)) + 1)]
        calls = tuple(None if entry is None else label(entry) for entry in window)
        alike[calls, tuple(entry.seq for entry in window if entry and not entry.done)].append(pid)
    for (calls, pending), pids in alike.items():
        yield Trail(tuple(pids), group, first, calls, pending)
