"""What a launch on one rank's GPU needs of the other ranks."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.model import streams
from gpuwatch.model.collectives import COUNTERPART, Collective, GroupKey, connection
from gpuwatch.model.jobs import RankState
from gpuwatch.model.streams import Launch


class Need(NamedTuple):
    """Something that a peer must finish before this rank's launch can."""

    peer: int  # an index in job.ranks
    # The peer's communicator; None if it is the peer's code that must act, and not its GPU.
    lane: Hashable = None
    # The index of the needed launch in the peer's queue; None if the peer has not enqueued it.
    position: int | None = None
    sure: bool = True  # False if a buffer may hold the data, so that the peer is not needed


def collective_needs(groups: Groups, key: GroupKey, seq: int) -> Iterator[Need]:
    for index in groups.members(key)[0]:
        if groups.enqueued(key, index) < seq:
            yield Need(index, key)
            continue
        for position, launch in enumerate(groups.queue(index)):
            if launch.lane == key and launch.entry.seq == seq and not launch.entry.p2p:
                yield Need(index, key, position)
                break


def peer_of(groups: Groups, transfer: Collective) -> int | None:
    """The global rank of a transfer's peer. The entry gives only its rank within the group."""
    members = groups.ranks_of(transfer.group) or ()
    return (
        None if transfer.peer is None or transfer.peer >= len(members) else members[transfer.peer]
    )


def transfer_needs(groups: Groups, index: int, launch: Launch) -> Iterator[Need]:
    """What a transfer needs of those of its peers that are on this host."""
    for transfer in launch.transfers:
        if (match := _match_for(groups, index, transfer)) is None:
            continue
        sure = match.ordinal is not None and not streams.may_finish_alone(transfer)
        queued = (
            Need(match.peer, theirs.lane, position, sure)
            for position, theirs in enumerate(groups.queue(match.peer))
            if any(map(match.is_met_by, theirs.transfers))
        )
        if need := next(queued, None):
            yield need
        elif not match.was_posted:
            yield Need(match.peer, streams.lane_of(launch.entry, match.own_place), None, sure)


def unanswering(groups: Groups, index: int, transfer: Collective) -> int | None:
    """The index of a transfer's peer, if that has not posted its side, is stopped or has died."""
    if (match := _match_for(groups, index, transfer)) is None:
        return None
    peer = groups.job.ranks[match.peer]
    posted = match.was_posted or any(not e.done and match.is_met_by(e) for e in peer.collectives)
    return None if posted and not out_of_action(peer) else match.peer


def out_of_action(rank: RankState) -> bool:
    return rank.state == "stopped" or rank.death is not None


class _Match(NamedTuple):
    """Identifies the other side of a transfer: the peer's send or receive that matches it.

    The nth receive on a connection takes the nth send, which may have finished long before.
    """

    peer: int
    own_place: int  # this rank's number within the group
    connection: str  # as the peer sees it
    ordinal: int | None  # None unless both ranks' transfers have all been counted
    was_posted: bool

    def is_met_by(self, entry: Collective) -> bool:
        return entry.connection == self.connection and self.ordinal in (None, entry.ordinal)


def _match_for(groups: Groups, index: int, transfer: Collective) -> _Match | None:
    members, number = groups.ranks_of(transfer.group) or (), groups.job.ranks[index].rank
    other = peer_of(groups, transfer)
    if other is None or other not in groups.index_of or number is None or number not in members:
        return None
    peer, place = groups.index_of[other], members.index(number)
    wanted = connection(transfer.group, COUNTERPART.get(transfer.op, ""), place)
    posted = groups.job.ranks[peer].transfers
    if posted is None or transfer.ordinal is None:
        return _Match(peer, place, wanted, None, was_posted=False)
    return _Match(peer, place, wanted, transfer.ordinal, posted.get(wanted, 0) >= transfer.ordinal)
