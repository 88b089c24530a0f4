"""One job's pace over time: its steps, who waits, and when its stacks are worth sampling."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.diagnosis.pace import arrivals, causes, lateness
from gpuwatch.diagnosis.pace.arrivals import Step
from gpuwatch.diagnosis.pace.steps import Steps, find_steps
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.pace import THIRDS, Pace, Profile, RankPace, Straggler

WINDOW = 2  # the time over which ranks are compared, as a multiple of stall_after
_MOST_CALLS = 8000  # the most calls that are compared at a time, over all ranks
_BINS = 24  # periods that stand in for steps where the calls have no pattern
_SLOWER, _CHANGED = 1.2, 1.07
_CHART = 60  # the most points in the chart of step times
# The pause between samplings of stacks, as a multiple of stall_after: when all is well, and while
# there is a straggler.
_RESAMPLE, _RECHECK = 30, 12
_BUSY = 50  # the utilisation, in percent, from which a GPU's clock is compared


class _Reading(NamedTuple):
    at: float
    gpu_seconds: float | None
    clock: int | None
    busy: int | None


class Order(NamedTuple):
    """Which ranks' stacks to sample, and for how long at least."""

    ranks: Sequence[RankState]
    seconds: float


class PaceHistory:
    def __init__(self) -> None:
        self.pace = Pace()
        self.straggler: Straggler | None = None
        self.since = 0.0  # when the straggler began
        self.suspects: frozenset[int] = frozenset()  # pids
        self._readings: dict[int, deque[_Reading]] = {}
        self._profiles: Mapping[int, Profile] = {}
        self._sampled: tuple[float, float | None, frozenset[int]] = -math.inf, None, frozenset()
        # The pids of the late ranks, and since when they have been late.
        self._late: tuple[frozenset[int] | None, float] = None, 0.0
        self._transfers = self._hidden = False
        # For each pattern of calls, the shortest step time that has held for several estimates.
        self._best: dict[object, float] = {}
        self._recent: deque[float] = deque(maxlen=THIRDS)
        self._chart: list[float] = []
        self._chart_pause, self._charted_at, self._even_at = 0.0, -math.inf, -math.inf

    def note(self, job: JobState, now: float, stall_after: float) -> None:
        """Records GPU readings and any send or receive. Called every tick, so as to miss none."""
        for rank in job.ranks:
            self._transfers |= rank.call is not None and rank.call.kind == "p2p"
            if (gpu := rank.gpu) is not None or rank.gpu_seconds is not None:
                readings = self._readings.setdefault(rank.pid, deque())
                clock, busy = (gpu.sm_clock_mhz, gpu.utilization_percent) if gpu else (None, None)
                readings.append(_Reading(now, rank.gpu_seconds, clock, busy))
                while now - readings[0].at > WINDOW * max(
                    stall_after, 5 * (self.pace.step_seconds or 0)
                ):
                    readings.popleft()

    def is_moving(self, job: JobState, now: float, stall_after: float) -> bool:
        newest = (rank.last_collective for rank in job.ranks)
        quiet = now - max((entry.at for entry in newest if entry), default=-math.inf)
        if self._transfers and self.pace.step_seconds is None:
            return not any(_stands_still(rank, now - stall_after / 4) for rank in job.ranks)
        return quiet < max(stall_after / 4, 2 * (self.pace.step_seconds or stall_after))

    def differs_from(self, step: float | None, factor: float = _CHANGED) -> bool:
        present = self.pace.step_seconds
        return bool(step and present and max(step / present, present / step) > factor)

    def order(self, job: JobState, now: float, stall_after: float) -> Order | None:
        """The ranks whose stacks should be sampled now, or None if no sampling is due.

        Stacks show why a suspect is late, and reveal waits that arrival times can't show.
        """
        (at, step, suspects), present = self._sampled, self.pace.step_seconds
        changed = self.differs_from(step)
        new = not self.suspects <= suspects
        if not (self.suspects or self.straggler or self._hidden or _on_gpus(job)):
            return None
        wait = 0 if new else 1 if changed else _RECHECK if self.straggler else _RESAMPLE
        if now - at < wait * stall_after or not (present or self._transfers or self.suspects):
            return None
        ranks = job.live
        if self.suspects and not self._hidden:
            peers = [rank for rank in ranks if rank.pid not in self.suspects][-2:]
            ranks = [*(rank for rank in ranks if rank.pid in self.suspects), *peers]
        return Order(ranks, 2 * THIRDS * present if present else stall_after)

    def take(self, profiles: Mapping[int, Profile], suspects: frozenset[int], now: float) -> None:
        self._profiles, self._sampled = profiles, (now, self.pace.step_seconds, suspects)

    def update(self, job: JobState, now: float, stall_after: float) -> None:
        runs = [rank.arrivals for rank in job.ranks]
        found = self._find_steps(job, now, stall_after) if all(runs) else None
        steps = _steps_of(job, found, WINDOW * stall_after) if all(runs) and len(runs) > 1 else []
        self._hidden = self._transfers or job.spans_hosts
        sampled_at, sampled_step, sampled_for = self._sampled
        still_late = self.suspects and self.suspects <= sampled_for
        if self.differs_from(sampled_step, _SLOWER) and sampled_at < now and not still_late:
            self._profiles = {}  # they were sampled at a pace that the job no longer has
        ranks = [self._of_rank(index, rank, steps) for index, rank in enumerate(job.ranks)]
        threshold = lateness.EASED if self.straggler else lateness.COSTLY
        watched = sum(step.seconds for step in steps)
        # A pipeline's stages reach a collective at different times by design, so arrival times are
        # not judged in a job that makes transfers.
        seen = late = None if self._transfers else lateness.by_arrivals(steps, ranks, threshold)
        blamed = frozenset(rank.pid for rank in late.culprits) if late else None
        if blamed != self._late[0]:
            self._late = blamed, now - watched
        # A fast job's steps cover only a short time, so the same ranks must stay late over several
        # updates before they are blamed.
        if now - self._late[1] < 0.75 * WINDOW * stall_after and self.straggler is None:
            late = None
        self.suspects = frozenset(rank.pid for rank in late.culprits) if late else frozenset()
        if not self.suspects <= self._sampled[2] and self.straggler is None:
            late = None  # a suspect is not reported until its stacks have been sampled
        verdict = causes.judge(late, ranks, hidden_waits=self._hidden)
        if verdict and steps and not (seen or self._hidden or _on_gpus(job)):
            verdict = None  # every wait shows in the arrivals, and they show no late rank
        elif verdict and seen and not late:
            # Other evidence shows a straggler too, so use the arrival times, which measure the loss
            # best.
            verdict = causes.judge(seen, ranks, hidden_waits=self._hidden)
        if verdict and self.straggler is None:
            self.since = self._late[1] if late else now
        self.straggler = verdict
        even = 0.0 if len(steps) >= lateness.LEAST_STEPS else None
        lost = round(verdict.lost_share, 3) if verdict else even
        self.pace = replace(self.pace, ranks=tuple(ranks), lost_share=lost)

    def _find_steps(self, job: JobState, now: float, stall_after: float) -> Steps | None:
        runs, known = job.ranks[0].arrivals, self.pace.step_seconds
        reach = max(WINDOW * stall_after, 3 * lateness.LEAST_STEPS * known) if known else math.inf
        had_steps = now - self._even_at < _RESAMPLE * stall_after
        # If the recent calls show no steps, the steps may have grown longer, so try all the calls.
        for span in dict.fromkeys((reach, math.inf)):
            times, _, beats = arrivals.since(runs, runs[-1].times[-1] - span * 1e9)
            self._transfers |= any(beat.transfer for beat in set(beats))
            if found := find_steps(times, beats, had_steps=had_steps):
                self._even_at = now if found.even else self._even_at
                break
        seconds, usual = found and found.seconds() / 1e9, None
        if found and seconds:
            self._recent.append(seconds)
            if len(self._recent) == THIRDS and len(self._best) < 64:
                self._best[found.pattern] = min(
                    max(self._recent), self._best.get(found.pattern, math.inf)
                )
            best = self._best.get(found.pattern, math.inf)
            usual = round(best, 4) if min(self._recent) > _SLOWER * best else None
            self._add_to_chart(seconds, now, stall_after)
        self.pace = Pace(round(seconds, 4) if seconds else None, usual, tuple(self._chart))
        return found

    def _add_to_chart(self, seconds: float, now: float, stall_after: float) -> None:
        if now - self._charted_at >= self._chart_pause:
            self._chart.append(round(seconds, 4))
            self._charted_at = now
        if len(self._chart) > _CHART:
            self._chart, self._chart_pause = (
                self._chart[::2],
                max(stall_after, 2 * self._chart_pause),
            )

    def _of_rank(self, index: int, rank: RankState, steps: Sequence[Step]) -> RankPace:
        profile = self._profiles.get(rank.pid)
        pace = RankPace(rank.rank, rank.pid, rank.host, profile=profile)
        if len(steps) >= THIRDS and not self._transfers:
            recent = lateness.usual(steps[len(steps) // THIRDS :])
            share = sum(step.waits[index] for step in recent) / sum(step.seconds for step in recent)
            late = max(0.0, fmean(lateness.leads(recent, index)))
            lead = sum(step.leads[index] for step in recent) / sum(step.seconds for step in recent)
            pace = replace(
                pace,
                waiting_share=round(share, 3),
                late_seconds=round(late, 4),
                lead_share=round(lead, 3),
                late_shares=lateness.late_shares(steps, index) if profile else None,
            )
        elif profile is not None:
            pace = replace(pace, waiting_share=round(fmean(profile.waiting), 3))
        return _with_gpu(pace, rank, list(self._readings.get(rank.pid, ())))


def _on_gpus(job: JobState) -> bool:
    return len(job.ranks) > 1 and any(entry.on_gpu for entry in job.ranks[0].collectives[-8:])


def _stands_still(rank: RankState, since: float) -> bool:
    samples = [sample for sample in rank.activity if sample.at >= since]
    return (
        len(samples) > 1
        and samples[0].wakeups == samples[-1].wakeups
        and samples[0].place == samples[-1].place
    )


def _steps_of(job: JobState, found: Steps | None, window: float) -> list[Step]:
    """The latest steps that every rank has been seen to finish."""
    runs = [rank.arrivals for rank in job.ranks]
    begin = max(each[0].times[0] for each in runs)
    end = min(each[-1].times[-1] for each in runs)
    if found is None:
        span = min(window * 1e9, end - begin)
        starts: Sequence[float] = [end - span * n / _BINS for n in range(_BINS, -1, -1)] * (
            span > 0
        )
    else:
        starts = [at for at in found.starts if begin <= at <= end]
        within = sum(at >= end - window * 1e9 for at in starts)
        calls = (
            sum(len(run.times) for run in runs[0])
            * len(runs)
            * found.seconds()
            / max(1, end - begin)
        )
        most = min(within, int(_MOST_CALLS / max(1.0, calls)))
        starts = starts[-max(most, 4 * THIRDS) - 1 :]
    if len(starts) < 2:
        return []
    first = starts[0] - (starts[1] - starts[0])
    return arrivals.waits_by_step([arrivals.since(each, first) for each in runs], starts)


def _with_gpu(pace: RankPace, rank: RankState, readings: Sequence[_Reading]) -> RankPace:
    if len(readings) <= 2 * THIRDS:
        return pace
    ends = [(len(readings) - 1) * n // THIRDS for n in range(THIRDS + 1)]
    parts = [readings[ends[n] : ends[n + 1] + 1] for n in range(THIRDS)]
    if all(reading.gpu_seconds is not None for reading in readings):
        spent = (
            ((p[-1].gpu_seconds or 0) - (p[0].gpu_seconds or 0)) / (p[-1].at - p[0].at)
            for p in parts
        )
        pace = replace(pace, in_collectives=tuple(round(min(1.0, share), 3) for share in spent))
    if (gpu := rank.gpu) is None or any(reading.busy is None for reading in readings):
        return pace
    # An idle GPU lowers its clock, so only readings taken while it is busy are compared.
    clocks = [[r.clock for r in part if r.clock and (r.busy or 0) >= _BUSY] for part in parts]
    return replace(
        pace,
        gpu=gpu.index,
        gpu_model=gpu.name,
        clocks=tuple(map(median, clocks)) if all(clocks) else (),
        gpu_busy=round(fmean(reading.busy or 0 for reading in readings) / 100, 3),
        throttles=gpu.throttle_reasons or (),
        watts=gpu.power_watts,
    )
