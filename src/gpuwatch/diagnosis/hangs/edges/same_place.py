"""Most ranks stand at one place, perhaps in an unknown library's collective, and await the rest."""

from collections import Counter
from collections.abc import Iterator, Mapping

from gpuwatch.diagnosis.hangs import activity
from gpuwatch.model.hangs import Via, Wait
from gpuwatch.model.jobs import JobState, RankState


def waits(job: JobState, free: Mapping[int, RankState]) -> Iterator[tuple[int, Wait]]:
    common, votes = Counter(rank.frames for rank in job.live).most_common(1)[0]
    if job.solo or not common or 2 * votes <= len(job.live):
        return
    most = {index: rank for index, rank in free.items() if rank.frames == common}
    odd = frozenset(
        i for i, r in free.items() if i not in most and not r.role and (r.thrown or not r.call)
    )
    # One of the odd ranks may be in a quick loop, and be caught in the same short sleep at every
    # sample. It then keeps waking, so the wait is timed from when those ranks stopped waking.
    woke = (activity.still_since(free[index], activity.OWN_WAKEUPS) or 0.0 for index in odd)
    since = max(woke, default=0.0)
    for index, rank in most.items():
        # torch's Flight Recorder, if it is on, would show a wait in any of torch's collectives. The
        # rank can then only be in a direct NCCL call, which spins, so it must be using the CPU.
        if rank.activity and (
            rank.recorder != "on" or activity.busy(rank, rank.activity[-1].at - 3)
        ):
            yield (
                index,
                Wait(max(since, activity.still_since(rank) or 0.0), odd, via=Via.SAME_PLACE),
            )
