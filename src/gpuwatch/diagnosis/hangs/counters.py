"""What NCCL's own counters add to a standstill that was found by other means."""

from collections import defaultdict

from gpuwatch.model.jobs import JobState, RankState


def _extremes(job: JobState) -> dict[tuple[int, str], tuple[int, int]]:
    """The fewest and the most launches that any rank has made, by communicator and operation."""
    counts = defaultdict(list)
    for rank in job.live:
        for communicator in rank.communicators:
            for op, launches in communicator.launches.items():
                counts[communicator.hash, op].append(launches)
    return {key: (min(found), max(found)) for key, found in counts.items()}


def _launches(rank: RankState) -> dict[tuple[int, str], int]:
    return {(c.hash, op): n for c in rank.communicators for op, n in c.launches.items()}


def ahead_in(rank: RankState, job: JobState) -> list[str]:
    extremes = _extremes(job) if rank.communicators else {}
    return [key[1] for key, n in _launches(rank).items() if n > extremes[key][0]]


def lacking(rank: RankState, job: JobState) -> list[tuple[str, int]]:
    """Each operation in which the rank is behind a peer, and the number of its next launch."""
    extremes = _extremes(job)
    return [(key[1], n + 1) for key, n in _launches(rank).items() if n < extremes[key][1]]


def behind(job: JobState) -> list[RankState]:
    """The ranks that have launched some operation fewer times than a peer has.

    A rank that is also ahead in another operation is waiting in that one, and so is left out.
    """
    extremes = _extremes(job)

    def is_to_blame(own: dict[tuple[int, str], int]) -> bool:
        return all(n == extremes[key][0] for key, n in own.items()) and any(
            n < extremes[key][1] for key, n in own.items()
        )

    return [rank for rank in job.live if is_to_blame(_launches(rank))]
