"""Profiles the job whose page is open, for as long as that page keeps asking for the profile."""

import contextlib
import threading
import time

from gpuwatch.diagnosis.usage.phases import Timeline, time_profile
from gpuwatch.model.jobs import RankState
from gpuwatch.model.report import Job
from gpuwatch.model.samples import MOST_RANKS, TimeProfile
from gpuwatch.sensors.sampling.profiler import Plan, Profiler
from gpuwatch.sensors.target import Target
from gpuwatch.system.kubernetes import host_name

_PLAN = Plan(pause=0.025, share=0.02, kept=600, whole_life=False)
_REFRESH = 1.0  # seconds between updates of the profile
_UNASKED = 4.0  # sampling stops once no page has asked for the profile for so many seconds


class LiveProfile:
    def __init__(self) -> None:
        self._job: str | None = None
        self._asked_at = 0.0
        self._latest: TimeProfile | None = None

    def of(self, job: Job) -> TimeProfile | None:
        """The job's latest profile. Asking starts the sampling, and keeps it going.

        If there are no samples, as when this user may not read the job, the result is the daemon's
        last profile.
        """
        self._asked_at = time.monotonic()
        if job.id != self._job:
            self._job, self._latest = job.id, None
            threading.Thread(target=self._sample, args=(job,), daemon=True).start()
        return self._latest or job.profile

    def _sample(self, job: Job) -> None:
        ranks, host = [], host_name()
        for row in [row for row in job.ranks if row.pid and row.host == host][:MOST_RANKS]:
            with contextlib.suppress(OSError):
                ranks.append((Target(row.pid or 0), RankState(row.rank, row.pid or 0, host)))
        profiler = Profiler(ranks, _PLAN)
        while not profiler.finished.wait(_REFRESH):
            profile = time_profile(list(map(Timeline, profiler.recordings())))
            if self._job != job.id:
                break
            self._latest = profile
            if time.monotonic() - self._asked_at > _UNASKED:
                self._job = None
        profiler.stop()
