"""destroy_process_group waits for the ranks that have not begun to leave."""

from collections.abc import Iterator, Mapping

from gpuwatch.diagnosis.hangs import activity
from gpuwatch.model.hangs import Via, Wait
from gpuwatch.model.jobs import JobState, RankState


def waits(job: JobState, free: Mapping[int, RankState]) -> Iterator[tuple[int, Wait]]:
    late = frozenset(index for index, rank in free.items() if rank.call is None and not rank.role)
    for index, rank in free.items():
        if rank.call is not None and rank.call.op == "destroy_process_group":
            yield index, Wait(activity.still_since(rank) or 0.0, late, via=Via.TEARDOWN)
