"""DDP reduces gradients inside backward(). With no recorder, only the stack hints at that wait."""

from collections.abc import Iterator, Mapping

from gpuwatch.diagnosis.hangs import activity
from gpuwatch.model import frames
from gpuwatch.model.hangs import Via, Wait
from gpuwatch.model.jobs import JobState, RankState


def waits(job: JobState, free: Mapping[int, RankState]) -> Iterator[tuple[int, Wait]]:
    inside = {
        index
        for index, rank in free.items()
        if rank.recorder != "on" and frames.shows("runs_backward", rank.frames[:1])
    }
    late = frozenset(i for i, rank in free.items() if i not in inside and not rank.role)
    for index in () if job.solo else inside:
        yield index, Wait(activity.still_since(free[index]) or 0.0, late, via=Via.BACKWARD)
