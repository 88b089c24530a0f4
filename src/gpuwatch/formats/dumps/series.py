"""Sorts dumps into jobs, and makes of each job the state that diagnosis takes."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuwatch.formats.dumps.entries import MAX_RANKS, parse_ranks
from gpuwatch.formats.dumps.rings import Ring
from gpuwatch.model.collectives import UNNAMED, Collective
from gpuwatch.model.jobs import Evidence, JobState, RankState
from gpuwatch.model.text import plain

_NUMBERED = re.compile(r"(?<!\d)(\d{1,7})((?:\.[A-Za-z]\w{0,9}){0,3})$")
_GENERIC = re.compile(r"|pickle|pkl|json|attempt_\d+")
_RANK_FOLDER = re.compile(r"(?:^|/)(?:rank\W?_?)?(\d{1,7})(/[^/]+)$")


class Place(NamedTuple):
    """What a dump's path says: its rank, and the series of files that it belongs to.

    The paths of one series differ only in the rank. `series` is the text before and after it.
    """

    series: tuple[str, str]
    rank: int


class RankDump(NamedTuple):
    path: str
    ring: Ring
    written_at: float | None


def place_of(path: str) -> Place | None:
    match = _NUMBERED.search(path) or _RANK_FOLDER.search(path)
    if match is None or int(match[1]) >= MAX_RANKS:
        return None
    return Place((path[: match.start(1)], match[2].removesuffix(".gz")), int(match[1]))


def folder_name(paths: Iterable[str]) -> str:
    """A name for the job that left these files.

    It is the name of their folder or, if that is generic, of the nearest folder above that is not.
    """
    folder = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    telling = (name for name in reversed(folder.split("/")) if not _GENERIC.fullmatch(name))
    return plain(next(telling, "the job"))


@dataclass
class DumpedJob:
    dumps: dict[int, RankDump] = field(default_factory=dict)
    # The ranks whose files can't be read, each with whether its file has any content.
    unreadable: dict[int, bool] = field(default_factory=dict)
    series: list[tuple[str, str]] = field(default_factory=list)

    @property
    def stated_size(self) -> int | None:
        """The job's size, as far as the dumps state it.

        gloo lists only the members of the group that was made last.
        """
        ring = next(iter(self.dumps.values())).ring
        only_default = ring.counts.keys() == {0} and set(ring.names.values()) == {"0"}
        listed = parse_ranks(ring.members.get("0") or ring.members.get("", "") * only_default)
        return len(listed) if listed and listed[-1] == len(listed) - 1 else None

    def accepts(self, other: "DumpedJob") -> bool:
        """Whether the other series is part of this job.

        It may hold another host's dumps, or the same dumps in another format.
        """
        shared = self.dumps.keys() & other.dumps.keys()
        return len({self.stated_size, other.stated_size} - {None}) < 2 and all(
            _last_call(self.dumps[rank]) == _last_call(other.dumps[rank]) for rank in shared
        )

    def absorb(self, other: "DumpedJob") -> None:
        for rank, dump in other.dumps.items():
            if rank not in self.dumps or any(entry.frames for entry in dump.ring.entries):
                self.dumps[rank] = dump
        self.unreadable |= other.unreadable
        self.series += other.series

    @property
    def name(self) -> str:
        return folder_name([dump.path for dump in self.dumps.values()])

    def state(self, number: int) -> JobState:
        texts = {text for dump in self.dumps.values() for text in dump.ring.members.values()}
        members = {text: ranks for text in texts if (ranks := parse_ranks(text))}
        size = 1 + max(
            (*self.dumps, *map(max, members.values()), *self._believable(self.unreadable))
        )
        counted = _counted_entries({rank: dump.ring for rank, dump in self.dumps.items()})
        states = (
            RankState(
                rank,
                0,
                "",
                recorder="on",
                collectives=(*counted[rank], *dump.ring.entries),
                groups={n: members[t] for n, t in dump.ring.members.items() if n and t in members},
                transfers=dump.ring.transfers,
                written_at=dump.written_at,
            )
            for rank, dump in sorted(self.dumps.items())
        )
        evidence = Evidence(
            "dumps",
            any(dump.ring.hides_transfers for dump in self.dumps.values()),
            frozenset(rank for rank, written in self.unreadable.items() if written),
            max(dump.ring.pace for dump in self.dumps.values()),
        )
        identifier = f"dumps-{number}"
        return JobState(identifier, self.name, "", None, size, tuple(states), evidence=evidence)

    def _believable(self, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if rank < (self.stated_size or 2 * len(self.dumps) + 1)]


def _last_call(dump: RankDump) -> tuple[float, str] | None:
    entries = dump.ring.entries
    return (entries[-1].at, entries[-1].op) if entries else None


def sort_into_jobs(series: Iterable[DumpedJob]) -> list[DumpedJob]:
    jobs: list[DumpedJob] = []
    for part in series:
        if job := next((job for job in jobs if job.accepts(part)), None):
            job.absorb(part)
        else:
            jobs.append(part)
    return jobs


def _counted_entries(rings: Mapping[int, Ring]) -> dict[int, list[Collective]]:
    """Makes up entries, for each rank, that stand for finished calls which its dump leaves out.

    A dump leaves calls out if it holds only the active entries, or if its ring has wrapped around.
    """
    waited_in: dict[str, str] = {}  # group -> backend
    awaited: dict[str, int] = {}  # group -> its first unfinished call
    mixed = set()  # groups with transfers, whose counters may count those instead
    ids: dict[int, Counter[str]] = defaultdict(Counter)
    for ring in rings.values():
        for entry in (entry for entry in ring.entries if not entry.done and not entry.p2p):
            waited_in[entry.group] = entry.backend
            awaited[entry.group] = min(entry.seq, awaited.get(entry.group, entry.seq))
        mixed |= {entry.group for entry in ring.entries if entry.p2p}
        for number, name in ring.names.items():
            ids[number][name] += 1
    counted: dict[int, list[Collective]] = defaultdict(list)
    for rank, ring in rings.items():
        names = _names(ring, ids)
        finished = {
            name: ring.counts[number]
            for number, name in names.items()
            if name in waited_in and name not in mixed and not ring.hides_transfers
        }
        # A counter whose group is unknown is taken to be this group's if it stops one short of the
        # call that the group waits in.
        unnamed = {count for number, count in ring.counts.items() if number not in names}
        for name in (awaited.keys() & ring.members.keys()) - finished.keys() - mixed:
            if awaited[name] - 1 in unnamed:
                finished[name] = awaited[name] - 1
        for entry in reversed(ring.entries):
            if entry.group in waited_in and not entry.p2p and not entry.piece:
                finished[entry.group] = 0 if entry.done else entry.seq - 1
        at = ring.entries[0].at if ring.entries else 0.0
        for name, seq in finished.items():
            if seq > 0:
                counted[rank].append(Collective(-1, waited_in[name], name, seq, UNNAMED, at, True))
    return counted


def _names(ring: Ring, ids: Mapping[int, Counter[str]]) -> dict[int, str]:
    """The group's name for each of a rank's counters, by the group's id.

    Only an entry gives both a group's id and its name, so for groups with no entry it is inferred.
    """
    known = {number: name for number, name in ring.names.items() if number in ring.counts}
    if len(known) == len(ring.counts):
        return known
    # Ids and names both count up as groups are made.
    if len(ring.members) == len(ring.counts) and all(_is_count(name) for name in ring.members):
        ordered = dict(zip(sorted(ring.counts), sorted(ring.members, key=int), strict=True))
        if known.items() <= ordered.items():
            return ordered
    # Ranks that run the same code give a group the same id.
    for number in ring.counts.keys() - known.keys():
        theirs = ids.get(number, Counter())
        names = [name for name in ring.members if name in theirs] or ["0"] * ("0" in theirs)
        if len(names) == 1 and names[0] not in known.values():
            known[number] = names[0]
    return known


def _is_count(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 10
