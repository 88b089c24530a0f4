"""The wait-for graph, and where it leads."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from gpuwatch.diagnosis.hangs import requests
from gpuwatch.diagnosis.hangs.edges import (
    backward,
    calls,
    children,
    gpu,
    replies,
    same_place,
    store,
    teardown,
)
from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.model.hangs import Wait

# The kinds of edge that are inferred, surest first. Each is tried only on the processes for which
# no earlier kind found a wait.
_INFERRED = (replies, children, teardown, store, gpu, backward, same_place)


class Graph(NamedTuple):
    """Who waits for whom.

    Its nodes are indexes in `job.processes`; within a process, the wait goes on along that
    process's obstacles.
    """

    groups: Groups
    seen: Mapping[int, Wait]  # the waits that name a call or a holder
    inferred: Mapping[int, Wait]
    idle: frozenset[int]

    def last(self) -> set[int]:
        """The processes at which the waits end, starting from the job's top-level processes.

        A child of another of the job's processes is included only if something waits for it. A
        process that has an inferred wait is left out, but a rank that is in a call is not.
        """
        processes, waits = self.groups.job.processes, {**self.inferred, **self.seen}
        helpers = {pid for each in processes if each.death is None for pid in each.children}
        tops = {i for i, each in enumerate(processes) if not each.death and each.pid not in helpers}
        followed = reachable(waits, {index: waits[index] for index in tops & waits.keys()})
        return tops.union(*(wait.on for wait in followed.values())) - self.inferred.keys()


def build(groups: Groups, now: float, *, wakeups: int = 0) -> Graph:
    job, idle = groups.job, requests.idle(groups.job)
    found = calls.find_waits(groups, now, wakeups=wakeups)
    seen = {index: wait for index, wait in found.items() if index not in idle}
    free = {i: p for i, p in enumerate(job.processes) if not (p.death or i in seen or i in idle)}
    inferred: dict[int, Wait] = {}
    for kind in _INFERRED if job.live else ():
        for index, wait in kind.waits(job, {i: p for i, p in free.items() if i not in inferred}):
            on = wait.on if kind is children else wait.on - idle
            if on and free[index].state != "stopped":
                inferred[index] = wait._replace(on=on)
    return Graph(groups, seen, inferred, idle)


def reachable(waits: Mapping[int, Wait], start: Mapping[int, Wait]) -> dict[int, Wait]:
    found, fresh = dict(start), start
    while fresh:
        awaited = frozenset[int]().union(*{wait.on for wait in fresh.values()})
        fresh = {i: waits[i] for i in awaited if i in waits and i not in found}
        found |= fresh
    return found


def ends(waits: Mapping[int, Wait]) -> list[set[int]]:
    """Where the waits lead: single ranks that wait for nobody, and cycles with no way out."""
    # Each set of awaited ranks is a node of its own, so N ranks that wait for M others take N + M
    # edges and not N * M.
    forward: dict[Hashable, Iterable[Hashable]] = {}
    for index, wait in waits.items():
        forward[index] = (wait.on,) if wait.on else ()
        if wait.on:
            forward[wait.on] = wait.on
    reverse: dict[Hashable, list[Hashable]] = defaultdict(list)
    for node, targets in forward.items():
        for target in targets:
            reverse[target].append(node)
    # As in Kosaraju's algorithm, the last node from which a backward search had to start lies in a
    # part of the graph that has no way out.
    seen: set[Hashable] = set()
    starts = [node for node in (*forward, *reverse) if _flood(reverse, node, seen)]
    seen.clear()
    last = [node for node in reversed(starts) if _flood(reverse, node, seen)]
    found = ({n for n in _flood(forward, node, set()) if isinstance(n, int)} for node in last)
    return sorted(found, key=min)


def _flood(
    edges: Mapping[Hashable, Iterable[Hashable]], start: Hashable, seen: set[Hashable]
) -> list[Hashable]:
    """The nodes that can be reached from `start` and were not in `seen`, which gains them."""
    found = [] if start in seen else [start]
    seen.add(start)
    for node in found:
        fresh = [target for target in edges.get(node, ()) if target not in seen]
        seen.update(fresh)
        found += fresh
    return found
