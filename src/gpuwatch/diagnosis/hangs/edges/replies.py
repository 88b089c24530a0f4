"""A server's engine waits for the reply of those workers that are not idle."""

from collections.abc import Iterator, Mapping

from gpuwatch.diagnosis.hangs import activity
from gpuwatch.model import frames
from gpuwatch.model.hangs import Via, Wait
from gpuwatch.model.jobs import JobState, RankState


def waits(job: JobState, free: Mapping[int, RankState]) -> Iterator[tuple[int, Wait]]:
    workers = frozenset(i for i, each in enumerate(job.ranks) if frames.duty_of(each.frames))
    for index, process in free.items():
        if any(loop.name is None for loop in frames.awaited_loops(process.frames)):
            # The engine polls for the reply, so only the workers show how long it has waited.
            since = min((activity.still_since(job.ranks[i]) or 0.0 for i in workers), default=0.0)
            yield index, Wait(since, workers - {index}, via=Via.REPLY)
