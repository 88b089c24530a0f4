"""Reduces one rank's dump to what diagnosis needs: its last entries, and a digest of the rest."""

import itertools
import operator
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuwatch.formats.dumps.entries import (
    CallSites,
    Dump,
    Entry,
    GroupEntries,
    by_group,
    collective,
    column,
    is_whole,
)
from gpuwatch.model.collectives import Collective, GroupKey, closes_batch, signature, usual_pause

_KEPT = 8  # how many of each group's last entries are kept, even if they have finished
_RECENT = 256

Call = tuple[GroupKey, int]


class Ring(Struct, frozen=True):
    entries: tuple[Collective, ...]
    calls: dict[GroupKey, tuple[bytes, bytes]]  # arrays of sequence numbers and signatures' hashes
    members: dict[str, str]
    names: dict[int, str]  # the groups' names, by their ids within the process
    counts: dict[int, int]  # the number of each group's last enqueued call, by the same ids
    pace: float  # the longest pause that the rank has made at least twice of late
    hides_transfers: bool  # it used gloo's send or recv, which leave no entry
    # The number of transfers on each connection; None unless the dump has them all.
    transfers: dict[str, int] | None


def reduce_dump(dump: Dump, wanted: Sequence[Call] = ()) -> Ring:
    """Reduces a dump to a Ring, which keeps the calls in `wanted` however old they are."""
    sites, kept, calls, names, hides = CallSites(), [], {}, {}, False
    counts = {number: status.last_enqueued_collective for number, status in dump.pg_status.items()}
    transfers: Counter[str] | None = Counter() if is_whole(dump) else None
    for entries in by_group(dump):
        last = collective(entries[-1])
        key = last.backend, last.group
        status = None
        if (number := entries[-1].pg_id) is not None:
            names[number], status = last.group, dump.pg_status.get(number)
        unretired = {kind for kind, sample in entries.samples.items() if not sample.retired}
        candidates = itertools.compress(
            itertools.count(), map(unretired.__contains__, entries.kinds)
        )
        unfinished = [i for i in candidates if entries[i].state != "completed"]
        completed = status.last_completed_collective if status else -1
        drained = status is not None and completed == status.last_enqueued_collective
        pieces, open_pieces = set[int](), set[int]()
        if not _is_hooked(entries[-1]):
            pieces, open_pieces = _pieces(entries, unfinished, completed if drained else None)
        elif number in counts:
            counts[number] += 1
        ordinals = _count_transfers(entries, transfers) if transfers is not None else {}
        timed = status is not None and status.last_started_collective >= 0
        chosen = {*range(len(entries))[-_KEPT:], *unfinished} - pieces | open_pieces
        for seq in (seq for group, seq in wanted if group == key):
            chosen |= {i for i, number in enumerate(entries.numbers) if number == seq}
        for i in chosen:
            after = i - 1 in pieces and entries[i - 1].is_p2p
            site, piece = sites.of(entries[i]), i in pieces
            entry = collective(entries[i], site, piece=piece, follows_transfer=after, timed=timed)
            kept.append(replace(entry, ordinal=ordinals[i]) if i in ordinals else entry)
        calls[key] = _digest(entries, pieces)
        hides |= (
            last.backend == "gloo" and (entries[-1].op_id or 0) > last.seq + entries[-1].p2p_seq_id
        )
    times = column(dump.entries[-_RECENT:], "time_created_ns")
    return Ring(
        tuple(sorted(kept, key=lambda entry: (entry.id, entry.at))),
        calls,
        dump.members,
        names,
        counts,
        usual_pause(map(operator.sub, times[1:], times)) / 1e9,
        hides,
        transfers,
    )


def _is_hooked(entry: Entry) -> bool:
    """Whether the entry is in the style of torch 2.15 and later.

    That style has no batches, and counts operations from 0.
    """
    counted_from_0 = entry.op_id == entry.collective_seq_id + entry.p2p_seq_id - 1
    backend = entry.profiling_name.partition(":")[0]
    return backend in ("nccl2", "nccl-lazy") or (backend == "gloo" and counted_from_0)


def _count_transfers(entries: GroupEntries, counts: Counter[str]) -> dict[int, int]:
    """Adds the group's transfers to `counts`, which is keyed by connection.

    Returns each transfer's number on its connection, by the index of its entry.
    """
    calls = {kind: collective(sample) for kind, sample in entries.samples.items() if sample.is_p2p}
    connections = {kind: call.connection for kind, call in calls.items()}
    ordinals = {}
    for index, kind in enumerate(entries.kinds if connections else ()):
        if name := connections.get(kind):
            counts[name] += 1
            ordinals[index] = counts[name]
    return ordinals


def _pieces(
    entries: GroupEntries, unfinished: Sequence[int], drained_at: int | None
) -> tuple[set[int], set[int]]:
    """The indexes of all pieces of NCCL's batches, and of the pieces of batches still in flight.

    A piece is an entry for one call of a batch, and it never finishes. A dump lacks the events that
    mark a piece in memory, so pieces are inferred from the entries around them. A dump of only the
    active entries also drops a batch's closing entry once that finishes, and keeps the pieces.
    """
    pieces: set[int] = set()
    in_flight: set[int] = set()
    pending = set(unfinished)
    batched = any(_closes(entries[j]) for i in unfinished for j in (i, i + 1) if j < len(entries))
    for (_, transfer), run in itertools.groupby(
        (i for i in unfinished if not _closes(entries[i])),
        lambda i: (entries[i].collective_seq_id, entries[i].p2p_seq_id),
    ):
        indexes = list(run)
        entry, after = entries[indexes[-1]], indexes[-1] + 1
        follows = after < len(entries) and entries[after].record_id == entry.record_id + 1
        if follows and _closes(entries[after]) and _same_batch(entry, entries[after]):
            pieces.update(indexes)
            in_flight.update(indexes if after in pending else ())
        elif entry.is_p2p and transfer:
            # A group's status holds the number of its last collective or of its last transfer,
            # whichever came later, so the two must be told apart.
            over = drained_at not in (None, entry.collective_seq_id)
            pieces.update(indexes if over or batched or len(indexes) > 1 else ())
    return pieces, in_flight


def _closes(entry: Entry) -> bool:
    return closes_batch(entry.profiling_name.partition(":")[2])


def _same_batch(piece: Entry, closing: Entry) -> bool:
    return piece.is_p2p or piece.collective_seq_id == closing.collective_seq_id


def _digest(entries: GroupEntries, pieces: set[int]) -> tuple[bytes, bytes]:
    calls = {kind: collective(sample) for kind, sample in entries.samples.items()}
    # The parser processes are forked from one parent, so hash() gives the same values in all of
    # them. 0 stands for an entry that can't be compared.
    by_kind = {
        kind: 0 if call.p2p or call.op == "coalesced" else hash(signature(call))
        for kind, call in calls.items()
    }
    hashes = list(map(by_kind.__getitem__, entries.kinds))
    for index in pieces:
        hashes[index] = 0
    numbers = entries.numbers
    if 0 in hashes:
        numbers, hashes = list(itertools.compress(numbers, hashes)), list(filter(None, hashes))
    return array("q", numbers).tobytes(), array("q", hashes).tobytes()


def disagreements(rings: Iterable[Ring]) -> list[Call]:
    """In each group, the first call on which the ranks' digests differ."""
    digests: dict[GroupKey, set[tuple[bytes, bytes]]] = defaultdict(set)
    for ring in rings:
        for key, digest in ring.calls.items():
            digests[key].add(digest)
    found = []
    for key, variants in digests.items():
        pairs: set[tuple[int, int]] = set()
        for numbers, hashes in variants if len(variants) > 1 else ():
            pairs.update(dict(zip(array("q", numbers), array("q", hashes), strict=True)).items())
        ordered = sorted(seq for seq, _ in pairs)
        if repeated := [a for a, b in itertools.pairwise(ordered) if a == b]:
            found.append((key, repeated[0]))
    return found
