"""Words that findings of several kinds share."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.stacks import ProcessStack
from gpuwatch.model.text import count, who

_CROWD = 64
LEFT_EARLY = "Every rank must make every call. Look for an early return or a shorter data loader."


class Words(NamedTuple):
    text: str
    advice: str


def title(job: JobState) -> str:
    if job.solo or (job.bare and not job.world_size):
        return job.name
    return f"{job.name} ({count(job.world_size or len(job.ranks), 'rank')})"


def names(ranks: Iterable[RankState]) -> str:
    ranks = list(ranks)
    parts = [f"its {each.role} (pid {each.pid})" for each in ranks if each.role]
    members = [(each.rank, each.pid) for each in ranks if not each.role]
    return " and ".join([who(members)] * (bool(members) or not parts) + parts)


def numbered(ranks: Iterable[int | None]) -> str:
    return who((rank, None) for rank in ranks)


def subject(ranks: Sequence[RankState], one: str, several: str) -> str:
    """The ranks' names, followed by the singular or the plural form of a verb."""
    return f"{names(ranks)} {one if len(ranks) == 1 else several}"


def python_stacks(ranks: Iterable[RankState]) -> tuple[ProcessStack, ...]:
    """The processes' Python stacks. In a process with very many threads, duplicates are dropped."""

    def stack(rank: RankState) -> ProcessStack:
        if len(rank.threads) <= _CROWD:
            return ProcessStack(rank.rank, rank.pid, rank.threads, rank.host)
        kept = tuple({thread.frames: thread for thread in reversed(rank.threads)}.values())[::-1]
        note = f"{len(rank.threads) - len(kept)} threads are left out, as they are where these are"
        return ProcessStack(rank.rank, rank.pid, kept, rank.host, note=note)

    return tuple(stack(rank) for rank in ranks if rank.threads)
