"""A host waits for its GPU, whose kernel may be a collective that left no entry."""

from collections.abc import Iterator, Mapping

from gpuwatch.diagnosis.hangs import activity, counters
from gpuwatch.model.hangs import Via, Wait
from gpuwatch.model.jobs import JobState, RankState


def waits(job: JobState, free: Mapping[int, RankState]) -> Iterator[tuple[int, Wait]]:
    held = {i: rank for i, rank in free.items() if rank.awaits_gpu or rank.gpu_mode == "spins"}
    lacking = {rank.pid for rank in counters.behind(job)} if held else set()
    behind = frozenset(index for index, rank in free.items() if rank.pid in lacking)
    peers = (i for i, rank in free.items() if i not in held and rank.call is None and not rank.role)
    on = behind or frozenset(() if job.solo or job.bare else peers)
    for index in held.keys() - behind:
        since, certainty = activity.held_by_gpu(held[index])
        yield index, Wait(since, on, via=Via.GPU, certainty=certainty)
