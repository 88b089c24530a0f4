"""Profiles a job whose GPU has been underused for a while, or whose steps have slowed."""

import math
from collections import deque
from collections.abc import Callable, Collection
from statistics import fmean

from msgspec.structs import replace

from gpuwatch.diagnosis.pace.counted import CountedPace
from gpuwatch.diagnosis.usage.phases import Timeline, time_profile
from gpuwatch.diagnosis.usage.waste import WORTH_CHANGING, underuse
from gpuwatch.diagnosis.wording.underuse import underuse_finding
from gpuwatch.model.frames import duty_of, shows
from gpuwatch.model.incidents import Finding
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.report import Job
from gpuwatch.model.samples import BACKWARD_PASSES, MOST_RANKS, TimeProfile
from gpuwatch.sensors.sampling.profiler import Plan, Profiler
from gpuwatch.sensors.target import Target

_UNDERUSED = 0.7  # a GPU whose mean utilisation is below this is underused
# In multiples of stall_after: how long underuse must last, how long a profile takes, the pause
# after a profile that found a cause, and the pause after a profile that found none.
_LASTS, _PROFILE, _RECHECK, _RESAMPLE = 3, 2, 12, 30
_ROUNDS, _SHARE = 400, 0.015


def gpu_load(job: JobState) -> float | None:
    """The mean utilisation of the job's GPUs, from 0 to 1, or None if it is unknown."""
    loads = (rank.gpu.utilization_percent for rank in job.live if rank.gpu is not None)
    known = [load for load in loads if load is not None]
    return fmean(known) / 100 if known else None


def gpus_of(job: JobState) -> set[int]:
    return {rank.gpu.index for rank in job.ranks if rank.gpu is not None}


class _Watched:
    def __init__(self, now: float) -> None:
        self.since, self.due = now, -math.inf
        self.loads: deque[tuple[float, float]] = deque()
        self.counted: dict[int, CountedPace] = {}  # by pid
        self.profiler: Profiler | None = None
        self.profile: TimeProfile | None = None
        self.finding: Finding | None = None

    def stop_sampling(self) -> None:
        if self.profiler is not None:
            self.profiler.stop()
        self.profiler = None


class UsageWatch:
    def __init__(self, target_of: Callable[[int], Target | None]) -> None:
        self._target_of = target_of
        self._jobs: dict[str, _Watched] = {}

    def keep(self, jobs: Collection[str]) -> None:
        for gone in self._jobs.keys() - jobs:
            self._jobs.pop(gone).stop_sampling()

    def follow(
        self, job: JobState, listed: Job, now: float, stall_after: float
    ) -> tuple[Job, Finding | None]:
        """Profiles the job if that is due, and returns its listing and any finding of underuse.

        The listing gains the latest profile and, for a job with no collectives, the step time from
        the job's own counters.
        """
        watched = self._jobs.get(job.id) or self._jobs.setdefault(job.id, _Watched(now))
        listed = _with_counted_steps(watched, job, listed, stall_after)
        if (load := gpu_load(job)) is not None:
            watched.loads.append((now, load))
        while watched.loads and now - watched.loads[0][0] > _LASTS * stall_after:
            watched.loads.popleft()
        busy = fmean(load for _, load in watched.loads) if watched.loads else None
        limit = 1 - WORTH_CHANGING if watched.finding else _UNDERUSED
        underused = busy is not None and busy < limit and now - watched.since > _LASTS * stall_after
        slowed = listed.pace.usual_step_seconds is not None
        if listed.state not in ("running", "slow") or not (underused or slowed):
            watched.stop_sampling()
            if watched.finding is not None:
                watched.profile, watched.finding, watched.due = None, None, now + stall_after
        elif watched.profiler is not None and watched.profiler.finished.is_set():
            timelines = list(map(Timeline, watched.profiler.recordings()))
            watched.profiler, watched.profile = None, time_profile(timelines)
            found = underuse(timelines, busy)
            watched.finding = found and replace(
                underuse_finding(found, job, gpus_of(job)),
                window=(_LASTS + 2 * _PROFILE) * stall_after,
            )
            watched.due = now + (_RECHECK if found else _RESAMPLE) * stall_after
        elif now >= watched.due and not any(each.profiler for each in self._jobs.values()):
            ranks = [(t, rank) for rank in workers_of(job) if (t := self._target_of(rank.pid))]
            pause = max(0.01, _PROFILE * stall_after / _ROUNDS)
            watched.profiler = Profiler(ranks[:MOST_RANKS], Plan(pause, _SHARE, _ROUNDS))
        if watched.profile is not None:
            listed = replace(listed, time_shares=watched.profile.shares, profile=watched.profile)
        return listed, watched.finding


def workers_of(job: JobState) -> list[RankState]:
    """The processes whose time counts as the job's.

    That leaves out a command's shells and loader workers.
    """
    if not job.solo or len(job.live) == 1:
        return job.live
    on_gpu = [each for each in job.live if each.gpu is not None or each.memory]
    # A loader's workers are sampled with the process that they feed, and a shell has no frames.
    fed = [each for each in job.live if each.frames and not _is_a_worker(each)]
    pids = {each.pid for each in fed}
    leads = on_gpu or list(filter(trains, fed))
    return leads or [each for each in fed if pids.isdisjoint(each.children)] or job.live


def _is_a_worker(rank: RankState) -> bool:
    duty = duty_of(rank.frames)
    return (duty is not None and duty.loop.name is not None) or shows(
        "waits_for_requests", rank.frames
    )


def trains(rank: RankState) -> bool:
    stepped = rank.counted is not None and bool(rank.counted.values.get(BACKWARD_PASSES))
    return stepped or bool(rank.memory) or shows("trains", rank.frames)


def _with_counted_steps(watched: _Watched, job: JobState, listed: Job, stall_after: float) -> Job:
    first = next(iter(workers_of(job)), None)
    if listed.step_seconds is not None or first is None or first.counted is None:
        return listed
    counted = watched.counted.get(first.pid) or CountedPace()
    watched.counted = {first.pid: counted}
    counted.update(first.counted, stall_after)
    if counted.pace.step_seconds is None:
        return listed
    pace = replace(counted.pace, ranks=listed.pace.ranks, lost_share=listed.pace.lost_share)
    return replace(listed, step_seconds=pace.step_seconds, pace=pace)
