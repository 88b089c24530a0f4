"""Sorts candidate processes into jobs, leaving out launchers and the ranks' own children."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from gpuwatch.sensors.jobs.identity import Identity


class Candidate(NamedTuple):
    identity: Identity
    ancestors: tuple[int, ...]


def inheritors(candidates: Mapping[int, Candidate]) -> set[int]:
    """The pids that look like ranks only because they inherited a rank's variables."""
    found = set()
    for pid, (identity, ancestors) in candidates.items():
        above = (candidates[a].identity for a in ancestors if a in candidates)
        launched = any(mark is not None for mark in identity.marks)
        if not identity.certain and any(
            (launched and identity.marks == other.marks)
            or (identity.bare and not other.bare and other.rank is not None)
            or (other.certain and identity.local_index is None)
            for other in above
        ):
            found.add(pid)
    return found


def group(candidates: Mapping[int, Candidate]) -> list[dict[int, int | None]]:
    """Each job as pid -> global rank, which is None where it can't be known."""
    skipped = inheritors(candidates)
    for pid, (identity, ancestors) in candidates.items():
        if pid in skipped:
            continue
        for ancestor in ancestors:
            other = candidates[ancestor].identity if ancestor in candidates else None
            # A candidate above a rank is a launcher, and is skipped. The exception is Lightning's
            # rank 0, which starts the other ranks but has a local index of its own.
            if other and not other.certain and other.local_index in (None, identity.local_index):
                skipped |= set() if identity.bare and other.bare else {ancestor}
    jobs = []
    for tied in _tied({p: c for p, c in candidates.items() if p not in skipped}):
        for pids in _split(tied, candidates):
            members = {pid: candidates[pid].identity for pid in pids}
            # A process whose only sign of being a rank is ucxx counts only if it has peers.
            counts = (i.certain or i.bare or i.rank is not None for i in members.values())
            if len(members) > 1 or any(counts):
                jobs.append(_ranks(members))
    return [job for job in jobs if job]


def _tied(candidates: Mapping[int, Candidate]) -> list[list[int]]:
    sets: list[tuple[set[Hashable], list[int]]] = []
    for pid, candidate in candidates.items():
        ties, pids = set(candidate.identity.ties), [pid]
        for other in [s for s in sets if s[0] & ties]:
            sets.remove(other)
            ties |= other[0]
            pids += other[1]
        sets.append((ties, pids))
    return [pids for _, pids in sets]


def _split(pids: list[int], candidates: Mapping[int, Candidate]) -> Sequence[list[int]]:
    """Splits processes into separate jobs if their ranks repeat or their world sizes differ.

    That is safer than comparing the calls of unrelated processes.
    """
    certain = [candidates[pid].identity for pid in pids if candidates[pid].identity.certain]
    numbers = [i.rank for i in certain if i.rank is not None]
    if len(numbers) == len(set(numbers)) and len({i.world_size for i in certain} - {None}) < 2:
        return [pids]
    by_parent = defaultdict(list)
    for pid in pids:
        by_parent[candidates[pid].ancestors[:1]].append(pid)
    if len(by_parent) == 1:
        return [[pid] for pid in pids]
    return [part for siblings in by_parent.values() for part in _split(siblings, candidates)]


def _ranks(members: Mapping[int, Identity]) -> dict[int, int | None]:
    taken = {i.rank for i in members.values() if i.certain and i.rank is not None}
    # A local index gives the global rank, once a peer shows where this host's ranks start.
    offsets = {
        i.rank - i.local_index
        for i in members.values()
        if i.rank is not None and i.local_index is not None
    }
    offset = next(iter(offsets)) if len(offsets) == 1 else None
    ranks: dict[int, int | None] = {}
    for pid, identity in members.items():
        rank = identity.rank
        if rank is None and identity.local_index is not None and offset is not None:
            rank = identity.local_index + offset
        if identity.certain or rank not in taken:
            ranks[pid] = rank
    claims = Counter(ranks.values())
    return {pid: rank if claims[rank] == 1 else None for pid, rank in ranks.items()}
