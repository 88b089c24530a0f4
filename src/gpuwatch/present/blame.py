"""Decides which ranks and stacks are marked as being to blame."""

from collections.abc import Collection

from gpuwatch.model.incidents import Culprit, RankRow
from gpuwatch.model.stacks import ProcessStack

Marked = Collection[Culprit | int | None]  # culprits, or pids on this host


def is_marked(member: RankRow | ProcessStack, marked: Marked) -> bool:
    """Whether this rank or process is among those in `marked`.

    Ranks are matched by rank number where they have one, as pids repeat across hosts and a dump
    gives no pids.
    """
    rank = None if isinstance(member, ProcessStack) and member.child else member.rank
    for mark in marked:
        if not isinstance(mark, Culprit):
            found = mark == member.pid
        elif rank is not None and mark.rank is not None:
            found = mark.rank == rank
        else:
            found = mark.pid is not None and mark.pid == member.pid
        if found:
            return True
    return False
