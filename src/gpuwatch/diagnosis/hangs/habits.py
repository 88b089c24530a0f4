"""What a job's past shows to be normal. A habit only delays or lowers a finding, and it expires."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from gpuwatch.diagnosis.hangs import activity
from gpuwatch.diagnosis.hangs.edges.calls import heads
from gpuwatch.model.collectives import Collective, gaps_between, usual_pause
from gpuwatch.model.hangs import Wait
from gpuwatch.model.jobs import JobState

_STEP_MARGIN = 2.0  # a wait is normal up to this many times the job's usual long pause
_RESUMED_MARGIN = 1.5  # or this many times the longest wait that ended at the same place
# How many seconds a wait that ended is remembered for, and for how many places at most.
_REMEMBERED, _MOST_PLACES = 86400.0, 1024
# A job is no longer taken for a server once it has worked for this many times `stall_after` without
# waiting for a request.
_SERVING = 12
_SLACK = 0.5  # seconds between a sample and its diagnosis


def earned_wait(pause: float, resumed_after: float, calls: Iterable[Collective]) -> float:
    """The longest wait that is normal for this job, going by its past.

    It is at most half of the calls' timeout.
    """
    learnt = max(_STEP_MARGIN * pause, _RESUMED_MARGIN * resumed_after)
    return min([learnt, *(call.timeout / 2 for call in calls if call.timeout)])


class _Waiting(NamedTuple):
    """A job's oldest wait, as it was last seen."""

    pid: int
    place: Hashable
    since: float
    seen_at: float


class Habits:
    def __init__(self) -> None:
        # For each place at which the job has waited and then gone on: how many seconds that wait
        # lasted, and the time at which it ended.
        self._resumed: dict[Hashable, tuple[float, float]] = {}
        self._waiting: _Waiting | None = None
        self._idle_at = -math.inf

    def was_idle(self, now: float, stall_after: float, *, idle: bool, stuck: bool) -> bool:
        if idle or (stuck and self._idle_at > now - _SERVING * stall_after):
            self._idle_at = now
        return self._idle_at > now - _SERVING * stall_after

    def forget_wait(self) -> None:
        self._waiting = None

    @property
    def has_come_back(self) -> bool:
        """Whether the job has waited at its present place before, and then gone on."""
        return self._waiting is not None and self._waiting.place in self._resumed

    def threshold(
        self, job: JobState, waits: Mapping[int, Wait], now: float, least: float
    ) -> float:
        """How many seconds these waits may last before they are reported, which is `least` or more.

        If the wait that was seen at the last call has ended, its length is remembered.
        """
        began = {job.ranks[index].pid: wait.since for index, wait in waits.items()}
        # A wait's start is an estimate, which can shift while the wait lasts. So the last wait is
        # over only if its rank has no wait now, or has one that began after that wait was last
        # seen.
        if (last := self._waiting) and began.get(last.pid, math.inf) > last.seen_at - _SLACK:
            self._learn(job, last, least)
        self._waiting = None
        if not began or any(rank.state == "stopped" for rank in job.ranks):
            return least  # a stopped rank is never normal, whatever the job's habits
        self._resumed = {k: v for k, v in self._resumed.items() if v[1] > now - _REMEMBERED}
        place, oldest = (
            frozenset(rank.line() for rank in job.ranks),
            min(began, key=began.__getitem__),
        )
        self._waiting = _Waiting(oldest, place, began[oldest], now)
        # A server's long pauses were waits for requests, so they do not excuse a wait in the middle
        # of a request.
        pause = (
            0.0
            if job.was_idle
            else max(usual_pause(gaps_between(r.collectives)) for r in job.ranks)
        )
        calls = filter(None, (wait.entry for wait in waits.values()))
        return max(least, earned_wait(pause, self._resumed.get(place, (0.0,))[0], calls))

    def _learn(self, job: JobState, last: _Waiting, least: float) -> None:
        # A wait that was merely lost from view has not ended.
        moved = any(activity.moved(rank, last.seen_at - _SLACK) for rank in job.live)
        lasted = max(last.seen_at - last.since, self._resumed.get(last.place, (0.0,))[0])
        went_on = moved or not any(map(heads, job.live))
        has_room = last.place in self._resumed or len(self._resumed) < _MOST_PLACES
        if went_on and lasted > least / _RESUMED_MARGIN and has_room:
            self._resumed[last.place] = lasted, last.seen_at
