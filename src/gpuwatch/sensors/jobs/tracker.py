"""Turns the process table into jobs, and samples them once a tick."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Set
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.model.jobs import Death, JobState
from gpuwatch.model.report import Source
from gpuwatch.model.text import digest
from gpuwatch.sensors.collectives.registry import SOURCES
from gpuwatch.sensors.collectives.source import QUIET, QUIET_AMONG_MANY
from gpuwatch.sensors.jobs import grouping, output, sources
from gpuwatch.sensors.jobs.discovery import Discovery, Process
from gpuwatch.sensors.jobs.employers import employers_of
from gpuwatch.sensors.jobs.exits import ExitWatcher
from gpuwatch.sensors.jobs.job import Member, TrackedJob, describe, directory_of, job_id, user_name
from gpuwatch.sensors.jobs.logfile import LogFile
from gpuwatch.sensors.jobs.meetings import Meetings
from gpuwatch.sensors.jobs.rank import RankSensor
from gpuwatch.sensors.jobs.traced import TracedDeaths
from gpuwatch.sensors.kernel import KernelEvidence
from gpuwatch.sensors.kernel_log import KernelLog
from gpuwatch.sensors.pods import PodEnds, placement_of
from gpuwatch.sensors.target import Target
from gpuwatch.system import procfs
from gpuwatch.system.deadlines import Guard

ENTRIES_PER_TICK = 512  # recorder entries decoded per tick, shared among all ranks
_LINGER = 5.0  # seconds that an ended job is kept, so that its deaths are diagnosed
_MANY_RANKS = 16
_MAX_FOLLOWED, _MAX_LOGS = 16, 8


class Followed(NamedTuple):
    """A process that the user named or gpuwatch started. It is watched even if it is no rank."""

    name: str | None = None
    command: str | None = None
    stderr: Callable[[], str | None] = lambda: None
    traced: Callable[[], bool] = lambda: False  # asked each time, as the tracer may be killed
    asked_to_end: Callable[[], bool] = lambda: False  # once asked, it may kill its own workers
    secrets: frozenset[str] = frozenset()  # the values of its secret arguments and variables


class JobTracker:
    def __init__(self, host: str, wake: Callable[[], None], *, only_followed: bool) -> None:
        self._host, self._only_followed = host, only_followed
        self.attached, self.read_stderr = False, True
        self.seconds: dict[str, float] = {}  # how long each source's last reading took
        self.on_gpus: Set[int] = frozenset()  # the pids that compute on a GPU
        self.unhurried: Set[str] = frozenset()  # the jobs that need only be read now and then
        self.unhurried_pause = 0.0
        self._discovery = Discovery()
        self._exits = ExitWatcher(wake)
        self._kernel = KernelEvidence(KernelLog(backlog=False))
        self._meetings, self._pod_ends = Meetings(), PodEnds(wake)
        self._guard: Guard[object] = Guard()
        self._jobs: list[TrackedJob] = []
        self._followed: dict[int, Followed] = {}
        self._had_ranks: set[int] = set()  # the followed processes below which ranks have ended
        self._traced = TracedDeaths(keep_for=_LINGER)

    def follow(self, pid: int, followed: Followed) -> None:
        self._followed[pid] = followed
        self._discovery.hurry(pid)
        theirs = {pid, *self._discovery.below(pid)}
        self._jobs = [job for job in self._jobs if not (job.bare and theirs & job.members.keys())]
        try:
            identifier = job_id(procfs.stat(pid), solo=True)
        except OSError:
            identifier = f"pid-{pid}"
        name, command = followed.name or f"pid {pid}", followed.command or ""
        job = TrackedJob(identifier, name, command, user_name(), pid, solo=True)
        job.directory = directory_of(pid) or directory_of(os.getpid())  # it may have ended already
        job.output.secrets = followed.secrets
        self._jobs.append(job)

    def unfollow(self, pid: int) -> None:
        del self._followed[pid]
        self._had_ranks.discard(pid)
        self._jobs = [job for job in self._jobs if job.root != pid]
        self._discovery.hurry(pid)

    def note(self, death: Death) -> None:
        """Queues a death that a tracer saw, for the next sample."""
        self._traced.fresh.append(death)

    def sample(self) -> list[JobState]:
        exits = self._exits.collect()
        self._record(exits)
        if hurried := bool(exits or self._traced.fresh):
            self._read(stacks=True)  # before the launcher removes the survivors
        began = time.monotonic()
        self._discovery.scan(self._followed, self.on_gpus, only_followed=self._only_followed)
        before = {pid for job in self._jobs for pid in job.members}
        self._regroup()
        found = time.monotonic()
        self._read(stacks=hurried, skip=before if hurried else set())
        self.seconds = {"jobs": found - began, "recorder": time.monotonic() - found}
        self._record(self._exits.collect())
        self._traced.hand_to(self._jobs)
        self._annotate()
        self._read_logs()
        self._jobs = [job for job in self._jobs if job.solo or job.over_for() < _LINGER]
        return list(map(self._state, self._jobs))

    def output_of(self, job_id: str) -> str:
        """The tail of what a running job has logged. Reading it can block."""
        job = next((job for job in self._jobs if job.id == job_id), None)
        if job is None:
            return ""
        if job.root is not None:
            return job.output.masked(self._followed[job.root].stderr()) or ""
        files = {member.log.identity: member.log for member in job.members.values()}
        texts = (log.read(from_before=True) for log in list(files.values())[:_MAX_LOGS])
        return job.output.masked("\n".join(texts)) or ""

    def with_output(self, state: JobState) -> JobState:
        """Adds the tracebacks and the last complaint from a stuck job's output to its state.

        The output of a job that has not failed is not read otherwise.
        """
        if state.logs:
            return state
        texts: list[str] = []
        self._guard.run({("logs", state.id): lambda: texts.append(self.output_of(state.id))})
        logs, complaint = output.while_running(list(texts))
        return replace(state, logs=logs, complaint=complaint)

    def target(self, pid: int) -> Target | None:
        return next((j.members[pid].sensor.target for j in self._jobs if pid in j.members), None)

    def sources(self) -> list[Source]:
        ranks = [m.sensor for job in self._jobs if not job.solo for m in job.live.values()]
        health = (
            kind.health([(r.sources[kind], r.state) for r in ranks]) for kind in SOURCES if ranks
        )
        stuck = self._discovery.stuck | {key for key in self._guard.stuck if isinstance(key, int)}
        return [
            sources.access(self._discovery.denied, stuck),
            *filter(None, health),
            *sources.allocators([m.sensor for job in self._jobs for m in job.live.values()]),
            self._kernel.source,
        ]

    def close(self) -> None:
        self._exits.close()
        self._kernel.close()

    def _state(self, job: TrackedJob) -> JobState:
        followed = self._followed.get(job.root or 0, Followed(traced=lambda: self.attached))
        state = job.state(self._host, followed.stderr)
        spawning_at = self._discovery.spawning_at(job.members)
        cancelled = state.cancelled or followed.asked_to_end()
        return replace(
            state, traced=followed.traced(), spawning_at=spawning_at, cancelled=cancelled
        )

    def _regroup(self) -> None:
        processes = self._discovery.processes
        owners = {pid: job for job in self._jobs if not job.solo for pid in job.live}
        ended = {
            (pid, member.sensor.stat.start)
            for job in self._jobs
            for pid, member in job.members.items()
            if member.death
        }
        candidates = {
            pid: candidate
            for pid, candidate in self._discovery.candidates().items()
            if (pid, processes[pid].stat.start) not in ended
        }
        claimed: list[TrackedJob] = []
        for ranks in self._meetings.join(grouping.group(candidates), candidates):
            known = [owners[pid] for pid in sorted(ranks) if pid in owners]
            job = next((j for j in known if not any(j is c for c in claimed)), None)
            # A job that is going down is not split, as a rank that exits can lose its identity.
            if job is None and len(known) == len(ranks) and all(j.has_failures for j in known):
                owners = {pid: owner for pid, owner in owners.items() if pid not in ranks}
                continue
            claimed.append(job := job or self._new_job(processes[min(ranks)]))
            for pid, rank in ranks.items():
                if pid not in job.members:
                    previous = owners[pid].members.pop(pid) if pid in owners else None
                    job.members[pid] = previous or self._new_member(processes[pid])
                    job.joined_at = time.monotonic()
                owners.pop(pid, None)
                job.members[pid].rank = job.members[pid].rank if rank is None else rank
            # A process that was slow to read may have been followed as a job of its own. Once it is
            # known to be a rank, its real job takes that one's place.
            job.root = job.root or next((pid for pid in ranks if pid in self._followed), None)
            identities = sorted(
                (candidates[pid].identity for pid in ranks), key=lambda i: i.certain
            )
            job.world_size = next((i.world_size for i in identities[::-1] if i.world_size), None)
            job.origin = identities[-1].origin
            job.bare = all(identity.bare for identity in identities)
            self._watch_employers(job)
        for pid, job in owners.items():
            if pid in candidates:
                del job.members[pid]  # it turned out to be a launcher
        for job in self._jobs:
            self._check_members(job)
            self._enrol_parents(job)
            if job.root is not None and not job.solo and len(job.live) < len(job.members):
                self._had_ranks.add(job.root)
        self._jobs = [job for job in self._jobs if job.members or job.solo]

    def _watch_employers(self, job: TrackedJob) -> None:
        """Finds the processes that the job's members work for, and watches for their exits.

        No watch is needed in a followed job, whose tracer reports deaths. A job with a launcher is
        skipped, as the launcher reports the deaths of its ranks.
        """
        launched = job.origin.run is not None and not job.bare
        for pid, member in () if launched else job.live.items():
            if member.above is None:
                above = employers_of(pid)
                member.above = tuple(stat.pid for stat in above)
                member.employers = member.above if job.root is None else ()
                for stat in above if job.root is None else ():
                    if stat.pid not in job.employers and stat.pid not in job.members:
                        job.employers[stat.pid] = None
                        self._exits.watch(stat)

    def _enrol_parents(self, job: TrackedJob) -> None:
        """Sets `job.parents` to the ranks' ancestors that are a server's front end or engine."""
        above = dict.fromkeys(pid for member in job.live.values() for pid in member.above or ())
        known, job.parents = job.parents, {}
        for pid in above:
            process = self._discovery.processes.get(pid)
            if process and process.role and process.target and pid not in job.members:
                if pid != job.root and pid not in job.server_parts:
                    job.server_parts.add(pid)
                    job.employers.setdefault(pid, None)
                sensor = functools.partial(RankSensor, process.target, process.stat, self._host)
                job.parents[pid] = known.get(pid) or Member(
                    sensor(), (), LogFile(pid), role=process.role, placement=placement_of(pid)
                )

    def _check_members(self, job: TrackedJob) -> None:
        processes = self._discovery.processes
        if job.solo and job.root is not None:
            self._enrol(job, job.root)
        for pid, member in job.live.items():
            process = processes.get(pid)
            if process is None or process.stat.start != member.sensor.stat.start:
                if member.missing:
                    member.death = Death(pid, time.monotonic(), None)
                member.missing = True
            elif process.target and process.target is not member.sensor.target:  # after exec
                member.sensor = RankSensor(process.target, process.stat, self._host)

    def _enrol(self, job: TrackedJob, root: int) -> None:
        """Makes a followed process a member of its solo job, with the Python processes below it.

        Those processes do its work. They are left out if ranks have been found among them.
        """
        for pid, member in list(job.members.items()):
            if pid != root and member.death and not member.death.code:
                del job.members[pid]
        ranked = any(other.root == root and not other.solo for other in self._jobs)
        for pid in (root, *(() if ranked else self._discovery.below(root))):
            process = self._discovery.processes.get(pid)
            fresh = pid not in job.members and pid not in job.deaths
            if fresh and process and process.target and len(job.live) < _MAX_FOLLOWED:
                job.members[pid] = self._new_member(process)

    def _new_job(self, first: Process) -> TrackedJob:
        pid = first.stat.pid
        root = next(
            (p for p in (pid, *self._discovery.ancestors(pid)) if p in self._followed), None
        )
        identifier = job_id(first.stat)
        # The process may be leaving a job that was named after it, and two jobs with one id would
        # overwrite each other's findings.
        while any(other.id == identifier for other in self._jobs):
            identifier = digest(identifier)
        job = TrackedJob(identifier, first.stat.name, "", None, root)
        if root is not None:
            job.output.secrets = self._followed[root].secrets
            # Its ranks may have ended already, and they most likely ran where their command did.
            command = next(each for each in self._jobs if each.solo and each.root == root)
            job.directory = directory_of(pid) or command.directory
        if root is not None and root in self._had_ranks:
            job.output.skip(self._followed[root].stderr())
        if root is not None and (name := self._followed[root].name):
            job.name, job.command, job.user = (
                name,
                self._followed[root].command or name,
                user_name(),
            )
        elif root is None:
            # The job's other ranks may be old shells that have only now called exec, and old
            # processes are seldom looked at.
            for ancestor in self._discovery.ancestors(pid)[:2]:
                self._discovery.hurry(ancestor)
        self._jobs.append(job)
        return job

    def _new_member(self, process: Process) -> Member:
        assert process.target is not None
        pid = process.stat.pid
        self._exits.watch(process.stat)
        sensor = RankSensor(process.target, process.stat, self._host)
        placement = placement_of(pid)
        log = LogFile(pid, placement.log if placement else None)
        member = Member(sensor, self._discovery.ancestors(pid), log, placement=placement)
        with contextlib.suppress(OSError):
            member.cgroup = procfs.cgroup_directory(pid, "memory")
        return member

    def _read(self, *, stacks: bool, skip: set[int] | None = None) -> None:
        ranks = {pid for job in self._jobs if not job.solo for pid in job.live}
        hidden = {job.root for job in self._jobs if not job.solo}
        watched = ranks.union(*(job.parents for job in self._jobs))
        budget = max(24, ENTRIES_PER_TICK // max(1, len(ranks)))
        quiet = QUIET_AMONG_MANY if len(ranks) > _MANY_RANKS else QUIET
        reads: dict[object, Callable[[], None]] = {}
        members = []
        for job in self._jobs:
            if job.solo and job.root in hidden:
                continue  # its ranks are listed as the job instead
            if job.id in self.unhurried and time.monotonic() - job.read_at < self.unhurried_pause:
                continue
            job.read_at = time.monotonic()
            for pid, member in (job.live | job.parents).items():
                if (not job.command or job.name.startswith("ray::")) and job.id not in reads:
                    reads[job.id] = functools.partial(describe, job, pid, member)
                if not skip or pid not in skip:
                    below, member.sensor.quiet = self._discovery.below(pid, watched), quiet
                    sample = functools.partial(member.sensor.sample, budget, below, stacks=stacks)
                    reads[pid] = sample
                    members.append((pid, member))
            if len(job.members) > 1 and not job.solo:
                reads["calls", job.id] = job.compare_calls
        late = self._guard.run(reads)
        for pid, member in members:
            member.readable = pid not in late

    def _read_logs(self) -> None:
        reads: dict[object, Callable[[], None]] = {}
        for job in self._jobs if self.read_stderr else ():
            if job.root is None:
                fresh = [(pid, m.log) for pid, m in job.live.items() if not m.log.looked]
                reads |= {("log", pid): log.open for pid, log in fresh}
                if job.has_failures:
                    reads["logs", job.id] = job.read_logs
        self._guard.run(reads)

    def _record(self, exits: list[Death]) -> None:
        for death in exits:
            for job in self._jobs:
                member = job.members.get(death.pid)
                if member and (member.death is None or member.death.code is None):
                    member.death = death
                if death.pid in job.employers:
                    job.employers[death.pid] = death

    def _annotate(self) -> None:
        members = [member for job in self._jobs for member in job.members.values()]
        self._kernel.poll(member.cgroup for member in members if member.cgroup)
        for member in members:
            if member.death and not member.death.kernel_line:
                tids = (thread.tid for thread in member.sensor.state.threads if thread.tid)
                member.death = self._kernel.annotate(member.death, member.cgroup, tids)
            if member.death and not member.death.traced:
                member.death = self._pod_ends.annotate(member.death, member.placement)
        for job in self._jobs:
            cgroup = next((member.cgroup for member in job.members.values()), None)
            for pid, death in job.deaths.items():
                if not death.kernel_line:
                    job.deaths[pid] = self._kernel.annotate(death, cgroup, ())
