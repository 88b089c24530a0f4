"""The engine's side of pace: it compares a job's ranks, and samples their stacks."""

import time
from collections.abc import Callable, Collection

from msgspec.structs import replace

from gpuwatch.config import WatchConfig
from gpuwatch.diagnosis.pace.history import PaceHistory
from gpuwatch.diagnosis.pace.profiles import profile_of
from gpuwatch.diagnosis.wording.stragglers import straggler_finding
from gpuwatch.model.hangs import PATIENCE
from gpuwatch.model.incidents import Finding
from gpuwatch.model.jobs import JobState
from gpuwatch.model.pace import Pace
from gpuwatch.sensors.sampling.profiler import Plan, Profiler
from gpuwatch.sensors.target import Target

_ROUNDS, _RESTARTS = 240, 2
_SHORTEST_PAUSE = 0.012  # seconds between rounds
_STEPS = 30  # steps for which a restarted watch keeps a straggler open while it looks for it again
# The shares of a core that may go to comparing a job's ranks, to sampling in the daemon, and to
# sampling in a one-off command.
_COMPARING, _SAMPLING, _SAMPLING_BRISKLY = 0.0005, 0.015, 0.25


class _Watched:
    def __init__(self) -> None:
        self.history, self.due = PaceHistory(), 0.0
        self.profiler: Profiler | None = None
        self.suspects: frozenset[int] = frozenset()  # the suspected stragglers when sampling began
        self.step: float | None = None  # the step time when the sampling began
        self.restarts = 0
        self.is_brief = False  # the sampling is short enough for a one-off command to wait for it

    def stop_sampling(self) -> None:
        if self.profiler is not None:
            self.profiler.stop()
        self.profiler = None


class PaceWatch:
    def __init__(self, target_of: Callable[[int], Target | None], *, brisk: bool) -> None:
        self._target_of, self._brisk = target_of, brisk
        self._jobs: dict[str, _Watched] = {}

    def keep(self, jobs: Collection[str]) -> None:
        for gone in self._jobs.keys() - jobs:
            self._jobs.pop(gone).stop_sampling()

    def follow(self, job: JobState, now: float, config: WatchConfig) -> tuple[Pace, Finding | None]:
        """Updates and returns the job's pace, with a finding if the job has a straggler.

        The last verdict is kept through a pause, such as a checkpoint.
        """
        watched = self._jobs.get(job.id) or self._jobs.setdefault(job.id, _Watched())
        history, stall_after = watched.history, config.stall_after
        if len(job.live) < len(job.ranks):
            watched.stop_sampling()
            return history.pace, None
        history.note(job, now, stall_after)
        if not history.is_moving(job, now, stall_after):
            watched.stop_sampling()
        elif now >= watched.due or (watched.profiler and watched.profiler.finished.is_set()):
            self._update(watched, job, now, stall_after)
        soon = watched.profiler is not None and watched.is_brief
        pending, first = (
            soon and bool(watched.suspects),
            not any(r.profile for r in history.pace.ranks),
        )
        pace = replace(history.pace, pending=pending, sampling=soon and first and job.spans_hosts)
        if (verdict := history.straggler) is None:
            return pace, None
        found = straggler_finding(verdict, job, pace, config.straggler_warning, now - history.since)
        return pace, replace(
            found, window=PATIENCE * stall_after + _STEPS * (pace.step_seconds or 0)
        )

    def _update(self, watched: _Watched, job: JobState, now: float, stall_after: float) -> None:
        history, began = watched.history, time.thread_time()
        history.update(job, now, stall_after)
        if (
            history.differs_from(watched.step)
            and not watched.suspects
            and watched.restarts < _RESTARTS
            and watched.profiler
        ):
            watched.stop_sampling()  # some of the samples are from before the pace changed
            watched.restarts += 1
        elif watched.profiler and watched.profiler.finished.is_set():
            profiles = {each.pid: profile_of(each) for each in watched.profiler.recordings()}
            history.take(profiles, watched.suspects, now)
            watched.profiler, watched.restarts = None, 0
            history.update(job, now, stall_after)
        affordable = (time.thread_time() - began) / _COMPARING
        watched.due = now + min(max(affordable, stall_after / 4), 1.5 * stall_after)
        # Only one job is sampled at a time, so that the cost does not grow with the number of jobs.
        busy = any(other.profiler for other in self._jobs.values())
        if not busy and (order := history.order(job, now, stall_after)):
            ranks = [(target, r) for r in order.ranks if (target := self._target_of(r.pid))]
            watched.suspects, watched.is_brief = history.suspects, order.seconds <= stall_after
            watched.step = history.pace.step_seconds
            if self._brisk and not watched.is_brief:
                history.take({}, history.suspects, now)
                history.update(job, now, stall_after)
            else:
                share = _SAMPLING_BRISKLY if self._brisk else _SAMPLING
                pause = max(_SHORTEST_PAUSE, order.seconds / _ROUNDS)
                watched.profiler = Profiler(ranks, Plan(pause, share, _ROUNDS, helpers=False))
