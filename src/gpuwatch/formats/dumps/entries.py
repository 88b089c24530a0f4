"""Flight Recorder dumps of format 2.x, as pickle or JSON.

The unpickler refuses every class and function, so a pickle can't import or call anything. A pickle
can still ask for any amount of memory, time or stack, so callers parse it in a process that has
limits.
"""

import functools
import io
import operator
import pickle
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta, Struct

from gpuwatch.formats.recorder import collective_of
from gpuwatch.model.collectives import DTYPES, Collective, Shapes, Site, parse_name
from gpuwatch.model.errors import UserError
from gpuwatch.model.stacks import Frame, user_frame

MAX_RANKS = 1 << 20
_Count = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
_Name = Annotated[str, Meta(max_length=1024)]
_KIND = ("profiling_name", "input_sizes", "output_sizes", "input_dtypes", "retired")
_MAX_FRAMES, _MAX_DIMENSIONS = 512, 64
_DTYPES = dict(
    zip(
        ("Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double", "ComplexHalf"),
        DTYPES,
        strict=False,
    )
) | {"ComplexFloat": "complex64", "ComplexDouble": "complex128"}


class NotADumpError(UserError):
    """The file is undamaged, but holds something other than a recorder dump."""


class Entry(Struct, gc=False):
    """An entry of a dump, with only the fields that gpuwatch uses.

    The fields with defaults were added after format 2.0.
    """

    process_group: tuple[_Name, ...]
    collective_seq_id: _Count
    profiling_name: _Name
    time_created_ns: _Count
    record_id: int = 0
    pg_id: int | None = None
    p2p_seq_id: int = 0
    op_id: int | None = None
    is_p2p: bool = False
    retired: bool = False
    state: str = ""
    timeout_ms: _Count | None = None
    input_sizes: Shapes = ()
    output_sizes: Shapes = ()
    input_dtypes: tuple[_Name, ...] = ()
    output_dtypes: tuple[_Name, ...] = ()
    frames: Any = None  # checked only when they are needed, which is seldom


class _Frame(Struct, gc=False):
    name: _Name | None = None
    filename: Annotated[str, Meta(max_length=8192)] | None = None
    line: _Count | None = None


class _Config(Struct):
    ranks: str | list[int] = ""


class Status(Struct):
    last_enqueued_collective: _Count = -1
    last_started_collective: _Count = -1
    last_completed_collective: _Count = -1


class Dump(Struct):
    version: _Name
    # Left unvalidated, as validating every entry would add half to the time that reading takes.
    entries: list[Any] = []
    pg_config: dict[_Name, _Config] = {}
    pg_status: dict[int, Status] = {}  # by the group's id, which is local to the process

    @property
    def members(self) -> dict[str, str]:
        """Each group's ranks, as text for `parse_ranks`."""
        return {name: str(config.ranks) for name, config in self.pg_config.items()}


class _Peekable(io.BytesIO):
    def peek(self, size: int) -> bytes:
        """Lets the unpickler take all the data at once, instead of a `read` for each opcode."""
        return self.getvalue()[self.tell() :]


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        named = f"{module[:60]}.{name[:60]}"
        raise NotADumpError(f"this pickle would run {named}, and a recorder dump holds only data")


def parse_dump(raw: bytes, *, pickled: bool) -> Dump:
    """Parses a dump, or raises UserError.

    A JSON dump has some of its numbers as strings, hence `strict=False`.
    """
    data: Any = _unpickle(raw) if pickled else None
    if pickled and not (isinstance(data, dict) and {"entries", "pg_config"} & data.keys()):
        raise NotADumpError("it is a pickle, but not a recorder dump")
    try:
        data = data if pickled else msgspec.json.decode(raw)
        _check_version(data.get("version"))
        return msgspec.convert(data, Dump, strict=False)
    except msgspec.ValidationError as error:
        raise _misshapen(error) from None
    except RecursionError:
        raise UserError("it is nested too deeply to be a recorder dump") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise UserError(f"it is cut off or damaged: {str(error)[:200]}") from None


def _misshapen(error: Exception) -> UserError:
    what = f"an entry lacks {error}" if isinstance(error, KeyError) else str(error)
    return UserError(f"it is not laid out as a recorder dump: {what:.200}")


class GroupEntries:
    """One group's entries. Each is validated only when it is asked for, and most never are."""

    def __init__(self, raw: list[Any], kinds: list[bytes], samples: Mapping[bytes, Entry]) -> None:
        self._raw = raw
        # One key for each entry, shared by entries with the same operation, shapes, dtypes and
        # `retired` flag.
        self.kinds = kinds
        self.samples = {kind: samples[kind] for kind in set(kinds)}
        self.numbers = column(raw, "collective_seq_id")

    def __len__(self) -> int:
        return len(self._raw)

    def __getitem__(self, index: int) -> Entry:
        if not isinstance(entry := self._raw[index], Entry):
            entry = self._raw[index] = _checked(entry)
        return entry


def _checked(raw: object) -> Entry:
    try:
        return msgspec.convert(raw, Entry, strict=False)
    except ValueError as error:
        raise _misshapen(error) from None


def column(entries: Sequence[Any], key: str) -> list[int]:
    try:
        values = list(map(operator.itemgetter(key), entries))
        return msgspec.convert(values, list[_Count], strict=False)
    except (LookupError, TypeError, ValueError) as error:
        raise _misshapen(error) from None


def by_group(dump: Dump) -> list[GroupEntries]:
    """The dump's entries, split by process group.

    A group that is made again keeps its name and counts from 1 again, so only the latest group of
    each name is returned.
    """
    if not (entries := dump.entries):
        return []
    _checked(entries[0])
    group = "pg_id" if "pg_id" in entries[0] else "process_group"
    fields = operator.itemgetter(group, *(key for key in _KIND if key in entries[0]))
    try:
        kinds = list(map(msgspec.msgpack.Encoder().encode, map(fields, entries)))
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise _misshapen(error) from None
    samples = {kind: _checked(raw) for kind, raw in dict(zip(kinds, entries, strict=True)).items()}
    indexes: dict[object, list[int]] = {(e.process_group, e.pg_id): [] for e in samples.values()}
    if len(indexes) == 1:
        return [GroupEntries(list(entries), kinds, samples)]
    places = {kind: indexes[e.process_group, e.pg_id] for kind, e in samples.items()}
    for index, kind in enumerate(kinds):
        places[kind].append(index)
    ordered = sorted(indexes.values(), key=lambda own: own[-1])
    latest = {samples[kinds[own[0]]].process_group: own for own in ordered}
    return [
        GroupEntries([entries[i] for i in own], [kinds[i] for i in own], samples)
        for own in latest.values()
    ]


def is_whole(dump: Dump) -> bool:
    """Whether the dump has every entry since the job began.

    That is so if the ring has not wrapped around, and no entry was left out.
    """
    if not dump.entries:
        return False
    first, last = _checked(dump.entries[0]), _checked(dump.entries[-1])
    return (first.record_id, last.record_id) == (0, len(dump.entries) - 1)


def _unpickle(raw: bytes) -> Any:
    try:
        return _DataOnly(_Peekable(raw)).load()
    except (UserError, MemoryError):
        raise
    except Exception as error:  # damage can raise nearly anything
        raise UserError(f"it is cut off or damaged: {str(error)[:200]}") from None


def _check_version(version: object) -> None:
    if not isinstance(version, str):
        raise UserError("it has no format version")
    if version.partition(".")[0] != "2":
        raise UserError(f"its format is {version[:20]}, and gpuwatch reads 2.x")


@functools.lru_cache(4096)
def parse_ranks(text: str) -> tuple[int, ...]:
    ranks = tuple(int(number) for number in re.findall(r"\d{1,9}", text))
    return ranks if max(ranks, default=0) < MAX_RANKS else ()


def collective(
    entry: Entry,
    site: Site | None = None,
    *,
    piece: bool = False,
    follows_transfer: bool = False,
    timed: bool = False,
) -> Collective:
    if not entry.process_group:
        raise UserError("an entry names no process group")
    shapes = entry.input_sizes + entry.output_sizes
    if any(len(s) > _MAX_DIMENSIONS or not all(0 <= n < 2**63 for n in s) for s in shapes):
        raise UserError("an entry has a tensor of an impossible shape")
    dtypes = entry.input_dtypes if entry.input_sizes else entry.output_dtypes
    return collective_of(
        parse_name(entry.profiling_name) or ("nccl", entry.profiling_name, None),
        site,
        is_p2p=entry.is_p2p,
        done=entry.retired or entry.state == "completed",
        piece=piece,
        follows_transfer=lambda: follows_transfer,
        started=True if entry.state == "started" else False if timed else None,
        id=entry.record_id,
        group=entry.process_group[0],
        seq=entry.collective_seq_id,
        at=entry.time_created_ns / 1e9,
        timeout=(entry.timeout_ms or 0) / 1e3 or None,
        inputs=entry.input_sizes,
        outputs=entry.output_sizes,
        # Early formats have sizes but no dtypes.
        dtypes=tuple(_DTYPES.get(name, name.lower()) for name in dtypes)
        or ("elements",) * bool(shapes),
    )


class CallSites:
    """Finds the user's line among an entry's frames.

    A pickle shares frame objects between entries, so results are cached by the frames' identities.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], Site | None] = {}

    def of(self, entry: Entry) -> Site | None:
        if not isinstance(entry.frames, list | tuple):
            return None
        frames = entry.frames[:_MAX_FRAMES]
        if (key := tuple(map(id, frames))) not in self._known:
            self._known[key] = _site(frames)
        return self._known[key]


def _site(frames: Sequence[object]) -> Site | None:
    try:
        sites = msgspec.convert(frames, list[_Frame])
    except ValueError:
        return None
    # With TORCH_NCCL_TRACE_CPP_STACK, native frames are mixed in.
    python = (s for s in sites if s.filename and s.filename.endswith((".py", ">")))
    stack = [Frame(site.name, site.filename, site.line) for site in python]
    own = user_frame(stack)
    return Site.of(stack)._replace(frames=(own,) if own else ())
