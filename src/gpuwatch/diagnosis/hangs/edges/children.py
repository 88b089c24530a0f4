"""A shell or a launcher waits for a process of the job that it has started."""

from collections.abc import Iterator, Mapping

from gpuwatch.diagnosis.hangs import activity, chains
from gpuwatch.model.hangs import Via, Wait
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.obstacles import Blocker


def waits(job: JobState, free: Mapping[int, RankState]) -> Iterator[tuple[int, Wait]]:
    index_of = {each.pid: index for index, each in enumerate(job.processes) if each.frames}
    for index, process in free.items():
        if process.obstacle is None or process.obstacle.kind is not Blocker.CHILD:
            continue
        links = chains.own(process)
        holders = [x.holder.pid for x in links if x.holder and x.kind is Blocker.CHILD]
        # A shell waits for all of a pipeline, and the kernel does not say for which part.
        below = [
            index_of[pid]
            for pid in (holders if process.frames else process.children)
            if pid in index_of
        ]
        since = activity.still_since(process) or 0.0
        yield index, Wait(since, frozenset(below[:1]), via=Via.CHILD)
