"""Entries of torch's Flight Recorder, and what can be worked out from them."""

import functools
import heapq
import math
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from gpuwatch.model.stacks import Frame

Shapes = tuple[tuple[int, ...], ...]
GroupKey = tuple[str, str]  # backend and name: one group can have a gloo and an NCCL side
Signature = tuple[str, int | None, str | None]  # operation, element count and dtype

UNNAMED = "collective"  # the operation of an entry that is known only from a group's counter
COUNTERPART = {"send": "recv", "recv": "send"}

# c10::ScalarType, in order.
DTYPES = (
    *("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"),
    *("complex32", "complex64", "complex128", "bool", "qint8", "quint8", "qint32", "bfloat16"),
    *("quint4x2", "quint2x4", "bits1x8", "bits2x4", "bits4x2", "bits8", "bits16"),
    *("float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz"),
    *("uint16", "uint32", "uint64"),
)
C10D_FILE = "distributed/distributed_c10d.py"
_NAME = re.compile(r"([a-z0-9_-]+):(\w+)(?: \d+(?:->|<-)(\d+))?", re.ASCII)
_CLOSES_BATCH = re.compile(r"([A-Z_]+_)?coalesced")  # "allreduce_coalesced" is one plain call
_ASYNCHRONOUS = ("isend", "irecv", "batch_isend_irecv", "_coalescing_manager")
_COALESCING = frozenset({"_coalescing_manager", "_start_coalescing"})
_OVERLAPPING = frozenset({"async_op", "async_ops", "stream", "set_stream", "Stream"})
_BITS = {"bool": 8, "bfloat16": 16}
_ALIASES = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "all_to_allv": "all_to_all",
    "all_to_all_single": "all_to_all",
}


class Collective(Struct, frozen=True, gc=False):
    id: int  # order of recording, within one rank and backend
    backend: str
    group: str  # the group's name, which all its members share
    seq: int
    op: str
    at: float  # when it was enqueued, on the snapshot's clock
    done: bool
    timeout: float | None = None
    inputs: Shapes = ()
    outputs: Shapes = ()
    dtypes: tuple[str, ...] = ()
    p2p: bool = False
    piece: bool = False  # part of a batch, whose state is on the "coalesced" entry that follows
    peer: int | None = None  # the other end of a transfer, as a rank within the group
    frames: tuple[Frame, ...] = ()
    overlaps: bool = False  # what the rank enqueues later may run beside it, on another stream
    batched: bool = False  # it may be one of several transfers that were launched together
    started: bool | None = None  # the GPU has reached it; known only with NCCL's timing on
    # Its number, from 1, among the rank's transfers on the same connection.
    ordinal: int | None = None
    # The module for which FSDP made the call; looked up only once the job has stopped.
    module: str | None = None

    @property
    def on_gpu(self) -> bool:
        return self.backend != "gloo"

    @property
    def group_key(self) -> GroupKey:
        return self.backend, self.group

    @property
    def connection(self) -> str:
        return connection(self.group, self.op, self.peer)

    @property
    def elements(self) -> int:
        """The element count that this rank contributes or, for a scatter, receives."""
        # Only the older NCCL backend records a placeholder as the output of a scatter.
        scatters = "reduce_scatter" in self.op or (self.op == "scatter" and self.backend != "nccl")
        shapes = self.outputs if scatters or not self.inputs else self.inputs
        return sum(map(math.prod, shapes))

    @property
    def bits(self) -> int:
        return self.elements * bits_of(self.dtypes[0]) if self.dtypes else 0

    @property
    def size(self) -> str | None:
        if not self.dtypes or self.op == "barrier":
            return None
        return f"{self.elements} x {self.dtypes[0]}"


def signature(entry: Collective) -> Signature:
    """The parts of a call on which all members of its group must agree.

    Shapes, splits and the root's extra tensors may differ, so they are left out.
    """
    op = entry.op
    if op in ("barrier", "coalesced") or not entry.dtypes:
        return op, None, None
    uneven = op.startswith("all_to_all") or "sparse" in op
    # The older NCCL backend records a placeholder for the tensor list that only the root has.
    if op in ("gather", "scatter") and entry.backend == "nccl":
        return op, None, None
    # Ranks may give or take unequal parts of a list, so it is the list that they must agree on.
    parts = {"all_gather": entry.outputs, "reduce_scatter": entry.inputs}.get(op, ())
    if len(set(map(math.prod, parts))) > 1:
        return op, sum(map(math.prod, parts)), entry.dtypes[0]
    return op, None if uneven else entry.elements, entry.dtypes[0]


def connection(group: str, op: str, peer: int | None) -> str:
    """Names one direction between a rank and a peer."""
    return f"{group} {op} {peer}"


def bits_of(dtype: str) -> int:
    digits = "".join(filter(str.isdigit, dtype.partition("_")[0]))
    return _BITS.get(dtype, int(digits or 8))


def closes_batch(op: str) -> bool:
    return _CLOSES_BATCH.fullmatch(op) is not None


class Site(NamedTuple):
    """Where a call was made, and what that shows of how it was launched."""

    frames: tuple[Frame, ...]
    overlaps: bool
    batched: bool

    @classmethod
    def of(cls, frames: Sequence[Frame], mentioned: Set[str] = frozenset()) -> "Site":
        """Works out from its stack how a call was launched.

        `mentioned` are the identifiers in the calling functions, where their code can be read. An
        entry does not say whether its call was asynchronous, so the call is taken to be
        asynchronous if a caller mentions async_op or a stream. A call from C++, as in DDP, has no
        frames and is taken to be asynchronous too.
        """
        calls = [frame.function for frame in frames if (frame.file or "").endswith(C10D_FILE)]
        overlaps = not calls or calls[-1] in _ASYNCHRONOUS or not _OVERLAPPING.isdisjoint(mentioned)
        batched = "batch_isend_irecv" in calls or not _COALESCING.isdisjoint(mentioned)
        return cls(tuple(frames), overlaps, batched)

    @classmethod
    def unknown(cls, *, is_transfer: bool) -> "Site":
        """The site of a call whose frames are unknown.

        Collectives are synchronous as a rule, and transfers are not.
        """
        return cls((), overlaps=is_transfer, batched=is_transfer)


@functools.lru_cache(1024)
def parse_name(name: str) -> tuple[str, str, int | None] | None:
    """Split a profiling name such as "nccl:send 0->1" into backend, operation and peer."""
    if (match := _NAME.match(name)) is None:
        return None
    backend, op, peer = match.groups()
    return backend, _ALIASES.get(op, op), None if peer is None else int(peer)


def usual_pause(gaps: Iterable[float]) -> float:
    """The longest pause between a rank's collectives that it has made at least twice."""
    longest = heapq.nlargest(2, gaps)
    return longest[1] if len(longest) == 2 else 0.0


def gaps_between(entries: Sequence[Collective]) -> Iterator[float]:
    return (b.at - a.at for a, b in pairwise(entries) if b.id == a.id + 1)
