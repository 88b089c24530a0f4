"""Gives each death that a tracer saw to the job that the process belonged to."""

import time
from collections.abc import Sequence
from signal import SIGKILL

from msgspec.structs import replace

from gpuwatch.model.jobs import Death
from gpuwatch.sensors.jobs.job import TrackedJob
from gpuwatch.system import procfs

_MAX_DEATHS = 1024  # kept for one job


class TracedDeaths:
    def __init__(self, keep_for: float) -> None:
        self.fresh: list[Death] = []
        # A short-lived process can die before gpuwatch is told to follow it, so a death that fits
        # no job is tried again for `keep_for` seconds.
        self._unplaced: list[Death] = []
        self._keep_for = keep_for

    def hand_to(self, jobs: Sequence[TrackedJob]) -> None:
        deaths, self.fresh, self._unplaced = [*self._unplaced, *self.fresh], [], []
        for death in deaths:
            if not _place(death, jobs) and time.monotonic() - death.at < self._keep_for:
                self._unplaced.append(death)
        _adopt_early_deaths(jobs)


def _place(death: Death, jobs: Sequence[TrackedJob]) -> bool:
    """Records the death in its job, and returns whether it has one."""
    lineage = {death.pid, *death.ancestors}
    for job in jobs if death.stderr else ():
        if job.root in lineage or not lineage.isdisjoint(job.members):
            death = replace(death, stderr=job.output.masked(death.stderr))
    for job in jobs:  # a followed process may be a rank of another job too
        _complete(job, death)
        if death.pid in job.server_parts and ((death.code or 0) > 0 or death.code == -SIGKILL):
            job.employers[death.pid] = replace(death, rank=None)
        if job.solo and job.root == death.pid and death.pid in job.members:
            job.members[death.pid].death = replace(death, rank=None)
    for job in sorted(jobs, key=lambda job: job.solo):
        if member := job.members.get(death.pid):
            member.death = replace(death, rank=None) if job.solo else death
            return True
        sibling = (death.collectives or death.rank is not None) and any(
            m.ancestors[:1] == death.ancestors[:1] for m in job.live.values()
        )
        below = job.root in lineage if job.solo else lineage & job.members.keys()
        if death.pid in job.deaths or sibling or below:
            job.deaths[death.pid] = death
            if len(job.deaths) > _MAX_DEATHS:
                _forget_one(job)
            return True
    return False


def _complete(job: TrackedJob, death: Death) -> None:
    """Replaces the job's first record of a crash, which has no stack, with the later one.

    The two may be given to different jobs, if the process's peers were found in between.
    """
    if (known := job.deaths.get(death.pid)) and known.capturing:
        job.deaths[death.pid] = death
    if (member := job.members.get(death.pid)) and member.death and member.death.capturing:
        member.death = replace(death, rank=member.death.rank)


def _adopt_early_deaths(jobs: Sequence[TrackedJob]) -> None:
    """Adds to each job the ranks that died before any of their peers was found."""
    solos = {job.root: job for job in jobs if job.solo}
    for job in jobs:
        if not job.solo and job.root in solos:
            parents = {member.ancestors[:1] for member in job.members.values()}
            born = min(m.sensor.stat.start for m in job.members.values()) / procfs.TICKS
            born -= time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()
            for pid, death in solos[job.root].deaths.items():
                is_rank = death.collectives or death.rank is not None
                if is_rank and death.ancestors[:1] in parents and death.at > born:
                    job.deaths[pid] = death


def _forget_one(job: TrackedJob) -> None:
    """Drops the oldest death that has no stack, or else the oldest death, so crashes go last."""
    plain = (pid for pid, death in job.deaths.items() if death.stack is None)
    del job.deaths[next(plain, next(iter(job.deaths)))]
