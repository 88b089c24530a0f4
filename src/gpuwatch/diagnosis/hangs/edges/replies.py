"""A server's engine waits for the reply of those workers that have not come back to rest."""

from collections.abc import Iterator, Mapping

from gpuwatch.diagnosis.hangs import activity
from gpuwatch.model import frames
from gpuwatch.model.hangs import Via, Wait
from gpuwatch.model.jobs import JobState, RankState


def waits(job: JobState, free: Mapping[int, RankState]) -> Iterator[tuple[int, Wait]]:
    workers = frozenset(i for i, each in enumerate(job.ranks) if frames.duty_of(each.frames))
    for index, process in free.items():
        if any(loop.name is None for loop in frames.awaited_loops(process.frames)):
            yield (
                index,
                Wait(activity.still_since(process) or 0.0, workers - {index}, via=Via.REPLY),
            )
