"""What `gpuwatch run` says at the end of a long job: its time, its memory, and what to change."""

import resource
import time

from gpuwatch.diagnosis.usage.phases import Timeline, time_profile
from gpuwatch.diagnosis.usage.waste import underuse
from gpuwatch.diagnosis.wording.underuse import underuse_finding
from gpuwatch.engine.loop import Engine
from gpuwatch.engine.usage import gpu_load, gpus_of, trains, workers_of
from gpuwatch.engine.view import View
from gpuwatch.model.jobs import JobState
from gpuwatch.model.samples import MOST_RANKS, Recording, TimeProfile
from gpuwatch.model.text import brief_time, duration, size
from gpuwatch.present.lines import Line
from gpuwatch.present.profiles import share_text
from gpuwatch.sensors.sampling.profiler import Plan, Profiler

_LONG = 6  # a job is summarised if it ran for this many times stall_after, or for a minute
_PLAN = Plan(pause=0.15, share=0.003, kept=2048)


class Account:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._began = engine, time.monotonic()
        self._job: JobState | None = None
        self._pids: set[int] = set()
        self._profiler: Profiler | None = None
        # A script may run several programs. These recordings are of the one that ran longest.
        self._longest: list[Recording] = []
        self._load: tuple[float, int] = 0.0, 0  # the sum of GPU utilisations, and their number
        self._peak_on_gpu = 0
        self._step: float | None = None
        self.profile: TimeProfile | None = None

    def follow(self, view: View) -> None:
        """Adds a tick's readings, and starts to profile the job's workers if they have changed."""
        if (
            job := min((j for j in view.jobs if j.live), key=lambda j: j.solo, default=None)
        ) is None:
            return
        if (load := gpu_load(job)) is not None:
            self._load = self._load[0] + load, self._load[1] + 1
        peaks = (each.peak_allocated_bytes for rank in job.live for each in rank.memory)
        self._peak_on_gpu = max(self._peak_on_gpu, *peaks, 0)
        self._step = next((j.step_seconds for j in view.report.jobs if j.step_seconds), self._step)
        ranks = workers_of(job)[:MOST_RANKS]
        self._job = job if self._job is None or gpus_of(job) or not job.solo else self._job
        if not (pids := {rank.pid for rank in ranks}) <= self._pids and self._may_switch(job):
            self._close()
            opened = [(t, r) for r in ranks if (t := self._engine.target(r.pid)) and t.python]
            self._pids = pids if opened else set()
            self._profiler = Profiler(opened, _PLAN) if opened else None

    def _may_switch(self, job: JobState) -> bool:
        """Whether the profiler may move to other processes.

        It stays on a process that trains, even if the job starts a child for a while.
        """
        own = [rank for rank in job.live if rank.pid in self._pids]
        return not job.solo or not any(map(trains, own))

    def _close(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
            both = self._longest, self._profiler.recordings()
            self._longest = max(both, key=lambda own: max((r.seconds for r in own), default=0))

    def lines(self) -> list[Line]:
        """Ends the profiling, and returns the summary. It is empty if the job ran only briefly."""
        self._close()
        seconds, job = time.monotonic() - self._began, self._job
        if job is None or seconds < min(60, _LONG * self._engine.config.watch.stall_after):
            return []
        timelines = list(map(Timeline, self._longest))
        self.profile, (load, readings) = time_profile(timelines), self._load
        busy = load / readings if readings else None
        # The kernel keeps the peak of the largest process that has been waited for.
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10
        facts = (
            f"{job.name} ran for {duration(seconds)}",
            self._step and f"{brief_time(self._step)} a step",
            busy is not None and f"GPU {busy:.0%} busy",
            self._peak_on_gpu and f"peak GPU memory {size(self._peak_on_gpu)}",
            peak and f"peak host memory {size(peak)}",
        )
        lines = [Line(f"gpuwatch: {', '.join(fact for fact in facts if fact)}", wrap=True)]
        if self.profile is not None:
            lines.append(Line(f"Its time: {share_text(self.profile)}", indent=2, wrap=True))
        if found := underuse(timelines, busy):
            finding = underuse_finding(found, job, gpus_of(job))
            lines.append(Line(f"{finding.summary}. {finding.advice}", "info", indent=2, wrap=True))
        return lines
