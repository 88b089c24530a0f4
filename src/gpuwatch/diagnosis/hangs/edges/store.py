"""A rank waits for a key in the store, which any rank that is not waiting may set."""

from collections.abc import Iterator, Mapping

from gpuwatch.diagnosis.hangs import activity
from gpuwatch.model.hangs import Via, Wait
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.obstacles import Blocker


def waits(job: JobState, free: Mapping[int, RankState]) -> Iterator[tuple[int, Wait]]:
    asking = {i: p for i, p in free.items() if p.obstacle and p.obstacle.kind is Blocker.STORE_KEY}
    others = frozenset(free.keys() - asking.keys())
    for index, rank in asking.items():
        yield (
            index,
            Wait(activity.still_since(rank) or 0.0, others, obstacle=rank.obstacle, via=Via.STORE),
        )
