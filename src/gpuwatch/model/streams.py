"""What a rank's GPU has yet to run, and which of it holds back which.

NCCL runs one launch at a time on each communicator, here called a lane. A synchronous call also
holds back all that the rank enqueues after it. An asynchronous one does so only from its wait(),
which leaves no trace. A call that sets up a communicator, or first connects two ranks, holds the
host until its peers come.

torch has two NCCL backends, and their entries differ:

- `nccl`, up to torch 2.14, makes a communicator at a group's first call, and may make one for each
  pair of ranks that sends. The pieces of a batch never finish, and a closing entry has its state.
  A transfer that is captured into a CUDA graph is recorded, and never finishes. A completion shows
  after 0.1 s, and never with TORCH_NCCL_BLOCKING_WAIT=1.
- `nccl2`, which "nccl" means from 2.15 on, makes a communicator with its group. Each piece of a
  batch finishes, and nothing closes it. A CUDA graph leaves no entry. A completion shows after 1 s.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from gpuwatch.model.collectives import Collective, closes_batch
from gpuwatch.model.jobs import RankState
from gpuwatch.model.stacks import user_frame

# NCCL's default buffer size (NCCL_BUFFSIZE). A rank that only sends, and sends no more than this,
# need not wait for its peers.
_BUFFER_BITS = 8 * 4 << 20
_SENDING = ("send", "broadcast", "reduce", "gather", "scatter")


class Launch(NamedTuple):
    """A collective, a transfer, or a batch of transfers that move together."""

    entry: Collective  # the entry that holds the launch's state and its call site
    transfers: tuple[Collective, ...]  # empty for a collective, or if they were not read
    lane: Hashable
    blocking: bool = False  # everything that the rank enqueued later waits for this launch
    # A later launch has finished, so the rank had not waited for this one by then.
    passed: bool = False


def queue(rank: RankState) -> list[Launch]:
    """The unfinished launches, oldest first."""
    entries = rank.collectives
    first = next((i for i, entry in enumerate(entries) if not entry.done and entry.on_gpu), None)
    if first is None:
        return []
    while first and entries[first - 1].piece:
        first -= 1
    pending: list[Launch] = []
    finished: set[Hashable] = set()
    for launch in reversed(list(_launches(entries[first:]))):
        if launch.entry.done:
            finished.add(launch.lane)
        # If a later launch in the same lane has finished, this one was never launched or was given
        # up, so it is left out.
        elif launch.lane not in finished:
            blocking = not launch.entry.overlaps or (not pending and _holds_host(rank, launch))
            pending.append(
                launch._replace(blocking=blocking and not finished, passed=bool(finished))
            )
    return pending[::-1]


def _launches(entries: Sequence[Collective]) -> Iterator[Launch]:
    batch: list[Collective] = []
    for entry in (entry for entry in entries if entry.on_gpu):
        if batch and not _continues(batch[-1], entry):
            yield from _unclosed(batch)
            batch = []
        if entry.piece or entry.batched:
            batch.append(entry)
        else:
            transfers = tuple(batch) if entry.peer is None else (entry,)
            yield Launch(entry, transfers if entry.p2p else (), lane_of(entry, entry.peer))
            batch = []
    yield from _unclosed(batch)


def lane_of(entry: Collective, peer: int | None) -> Hashable:
    """A key for the communicator on which an entry runs.

    nccl2 has one communicator for a group. Other backends may add one for each pair of ranks.
    """
    of_pair = entry.peer is not None and not entry.batched and entry.backend != "nccl2"
    return (entry.backend, entry.group, peer) if of_pair else (entry.backend, entry.group)


def _continues(last: Collective, entry: Collective) -> bool:
    if (entry.backend, entry.group, entry.id) != (last.backend, last.group, last.id + 1):
        return False
    if last.piece:
        return entry.piece or closes_batch(entry.op)
    # nccl2 records no end of a batch, so two batches from one line are taken for one. That errs on
    # the safe side, as the transfers of one batch can't deadlock.
    same_line = user_frame(entry.frames) == user_frame(last.frames)
    return entry.batched and entry.done == last.done and same_line


def _unclosed(batch: list[Collective]) -> Iterator[Launch]:
    """The launch, if any, for a batch that has no closing entry.

    Later backends never close a batch. In the older backend, pieces with no closing entry were
    captured into a CUDA graph or are still being added to, so they give no launch.
    """
    if batch and not batch[0].piece:
        yield Launch(batch[0], tuple(batch), lane_of(batch[0], None))


def _holds_host(rank: RankState, launch: Launch) -> bool:
    """Whether the rank is still inside the call that made this launch.

    NCCL holds the host while it connects two ranks for the first time.
    """
    in_call = rank.call is not None and rank.call.kind in ("collective", "p2p")
    return in_call and user_frame(launch.entry.frames) == user_frame(rank.frames)


def fronts(launches: Sequence[Launch]) -> list[Launch]:
    """The launches that the GPU may be at. One that holds back the whole rank comes first."""
    heads: dict[Hashable, Launch] = {}
    for launch in [each for each in launches if not each.passed] or launches:
        head = heads.setdefault(launch.lane, launch)
        if launch.blocking:
            return [head._replace(blocking=True), *(h for h in heads.values() if h is not head)]
    return list(heads.values())


def is_behind(launches: Sequence[Launch], index: int) -> bool:
    """Whether an earlier launch holds this one back, or may."""
    return any(
        not earlier.passed or earlier.lane == launches[index].lane for earlier in launches[:index]
    )


def name_of(launch: Launch) -> str:
    transfers = launch.transfers
    return (
        "batch_isend_irecv" if transfers[1:] else transfers[0].op if transfers else launch.entry.op
    )


def is_rooted(entry: Collective) -> bool:
    """Whether some ranks of this call only send, and so may finish before the others begin."""
    return entry.op in _SENDING


def may_finish_alone(entry: Collective) -> bool:
    return is_rooted(entry) and entry.bits <= _BUFFER_BITS
