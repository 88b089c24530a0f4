"""Which ranks and stacks are the ones to mark."""

from collections.abc import Collection

from gpuwatch.model.incidents import Culprit, RankRow
from gpuwatch.model.stacks import ProcessStack

Marked = Collection[Culprit | int | None]  # culprits, or pids on this host


def is_marked(member: RankRow | ProcessStack, marked: Marked) -> bool:
    """Whether it is one of the marked.

    Ranks are matched by number where they have one, as pids repeat across hosts and a dump gives
    none.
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
