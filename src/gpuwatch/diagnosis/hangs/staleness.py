"""Finds the ranks that have moved on since they were read, if they were read at different times."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.model.collectives import Collective, GroupKey
from gpuwatch.model.hangs import Wait

SKEW = 0.5  # seconds by which hosts' clocks may differ
_CAN_END_EARLY = ("broadcast", "reduce", "gather", "scatter", "coalesced")


def overtaken(groups: Groups, moments: Sequence[Hashable] | None = None) -> set[int]:
    """The ranks whose readings predate a collective that another rank has finished.

    `moments` has a value for each rank, which is equal for ranks that were read together.
    """
    moments = moments or range(len(groups.job.ranks))
    stale: set[Hashable] = set()
    for key, by_rank in groups.entries.items():
        proofs = (e for i, own in by_rank.items() for e in own if _all_had_come(groups, i, e))
        finished = max((entry.seq for entry in proofs), default=0)
        reached: dict[Hashable, int] = defaultdict(int)
        for index in groups.members(key)[0] if finished else ():
            if groups.job.ranks[index].recorder == "on":
                reached[moments[index]] = max(reached[moments[index]], _reached(groups, key, index))
        stale.update(moment for moment, seq in reached.items() if seq < finished)
    return {index for index, moment in enumerate(moments) if moment in stale}


def _all_had_come(groups: Groups, index: int, entry: Collective) -> bool:
    rank = groups.job.ranks[index]
    may_have_failed = rank.death is not None and entry is rank.collectives[-1]
    return entry.done and not (
        entry.p2p or entry.piece or entry.op in _CAN_END_EARLY or may_have_failed
    )


def _reached(groups: Groups, key: GroupKey, index: int) -> int:
    """The sequence number of the last of the group's collectives that the rank has reached.

    A GPU runs calls in order, so it has not reached those queued behind an unfinished call. That is
    not applied to dumps: they are often written after an error, which leaves calls marked as
    unfinished that the GPU did pass.
    """
    own = groups.entries[key].get(index, ()) if groups.job.evidence.is_sampled else ()
    held = (e.seq for e in own if e.on_gpu and not (e.done or e.p2p or e.op in _CAN_END_EARLY))
    return next(held, groups.enqueued(key, index))


def dumped_too_early(groups: Groups, waits: Mapping[int, Wait]) -> set[int]:
    # Only a GPU can be stuck in a call that its peers have completed. So a gloo rank that seems to
    # be in such a call was just dumped before its peers.
    passed = {
        index
        for index, wait in waits.items()
        if wait.lagging and wait.entry and not wait.entry.on_gpu
        if wait.entry.op not in _CAN_END_EARLY
    }
    return overtaken(groups) | passed | set(_late_senders(groups))


def _late_senders(groups: Groups) -> Iterator[int]:
    """The ranks whose recorder dump was written before they made a send that a peer waits for.

    A send and its receive have no sequence number in common, so only timestamps can show that.
    """
    ranks = groups.job.ranks
    for rank in ranks:
        received: Counter[int] = Counter()
        for entry in rank.collectives:
            members = groups.ranks_of(entry.group) or ()
            if entry.op != "recv" or not entry.done or entry.piece or entry.peer is None:
                continue
            sender = groups.index_of.get(members[entry.peer]) if members[entry.peer :] else None
            if sender is not None and (theirs := ranks[sender].collectives):
                received[sender] += entry.at > theirs[-1].at + SKEW
        for sender, number in received.items():
            if number > 1 + sum(not entry.done for entry in ranks[sender].collectives):
                yield sender
