"""Lines up the ranks' collectives by process group."""

import itertools
import operator
from collections import defaultdict

from gpuwatch.model import streams
from gpuwatch.model.collectives import Collective, GroupKey
from gpuwatch.model.jobs import JobState

_GROUP_KEY = operator.attrgetter("backend", "group")


class Groups:
    """A job's collectives and members, by process group.

    Ranks are identified by their index in `job.ranks`, as some have no known rank number.
    """

    def __init__(self, job: JobState) -> None:
        self.job = job
        self.index_of = {r.rank: i for i, r in enumerate(job.ranks) if r.rank is not None}
        self.entries: dict[GroupKey, dict[int, list[Collective]]] = defaultdict(dict)
        for index, rank in enumerate(job.ranks):
            for key, run in itertools.groupby(rank.collectives, _GROUP_KEY):
                self.entries[key].setdefault(index, []).extend(run)
        for by_rank in self.entries.values():
            _drop_earlier_incarnations(by_rank)
        # The look-ups below are cached, as they are repeated for every member of a group, and there
        # can be thousands of members.
        self._ranks: dict[str, tuple[int, ...]] = {}
        self._knowers: dict[str, set[int]] = defaultdict(set)
        for index, rank in enumerate(job.ranks):
            for name, ranks in rank.groups.items():
                self._ranks.setdefault(name, ranks)
                self._knowers[name].add(index)
        if job.world_size and "0" not in self._ranks:
            self._ranks["0"] = tuple(range(job.world_size))
        self._members: dict[GroupKey, tuple[frozenset[int], tuple[int, ...]]] = {}
        self._enqueued: dict[GroupKey, dict[int, int]] = {}
        self._elsewhere: tuple[int, ...] | None = None
        self._queues: dict[int, list[streams.Launch]] = {}

    def queue(self, index: int) -> list[streams.Launch]:
        if index not in self._queues:
            self._queues[index] = streams.queue(self.job.ranks[index])
        return self._queues[index]

    def ranks_of(self, name: str) -> tuple[int, ...] | None:
        """The group's global ranks, if any rank knows them."""
        return self._ranks.get(name)

    def members(self, key: GroupKey) -> tuple[frozenset[int], tuple[int, ...]]:
        """The indexes of the group's members on this host, and the rank numbers of the others."""
        if key not in self._members:
            local = self.entries[key].keys() | self._knowers[key[1]]
            ranks = self.ranks_of(key[1]) or ()
            local |= {self.index_of[rank] for rank in ranks if rank in self.index_of}
            if len(ranks) == self.job.world_size:
                local |= set(range(len(self.job.ranks)))
            elsewhere = tuple(rank for rank in ranks if rank not in self.index_of)
            self._members[key] = frozenset(local), elsewhere if len(local) < len(ranks) else ()
        return self._members[key]

    def elsewhere(self) -> tuple[int, ...]:
        """The job's ranks that are not on this host."""
        if self._elsewhere is None:
            size = self.job.world_size or 0
            ranks = range(size if size > len(self.job.ranks) else 0)
            self._elsewhere = tuple(rank for rank in ranks if rank not in self.index_of)
        return self._elsewhere

    def enqueued(self, key: GroupKey, index: int) -> int:
        if key not in self._enqueued:
            self._enqueued[key] = {
                i: max([e.seq for e in entries if not e.p2p], default=0)
                for i, entries in self.entries[key].items()
            }
        return self._enqueued[key].get(index, 0)

    def completed(self, key: GroupKey, index: int, seq: int) -> bool:
        own = [e for e in self.entries[key].get(index, ()) if not e.p2p and not e.piece]
        return any(e.seq >= seq for e in own) and all(e.done for e in own if e.seq <= seq)


def _drop_earlier_incarnations(by_rank: dict[int, list[Collective]]) -> None:
    """Drops entries of a group that has since been destroyed and made again.

    The new group keeps the name and counts from 1, and ranks make it at different moments. A rank
    that had finished everything before a peer began is still showing the old group. So is one
    whose last call was not yet seen to finish, if the peer began with another call and has not
    caught up.

    Times from different hosts can be seconds apart, though. So a rank is kept if that peer has
    finished the same call as the rank's last, which is how a rank looks that is only behind.
    """
    from_the_start = (entries for entries in by_rank.values() if entries[0].seq == 1)
    if (newest := max(from_the_start, key=lambda entries: entries[0].at, default=None)) is None:
        return
    for index, entries in list(by_rank.items()):
        ended = entries if entries[-1].done else entries[:-1]
        if not ended or entries[-1].at >= newest[0].at or not all(each.done for each in ended):
            continue
        last, finished = ended[-1], ((e.seq, e.op, e.inputs) for e in newest if e.done)
        began_apart = (entries[0].op, entries[0].inputs) != (newest[0].op, newest[0].inputs)
        is_over = entries[-1].done or (began_apart and newest[-1].seq < last.seq)
        if is_over and last.seq > 1 and (last.seq, last.op, last.inputs) not in finished:
            del by_rank[index]
