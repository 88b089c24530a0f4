"""Reads dump files on several cores, and sorts them into jobs."""

import functools
import os
import sys
from collections import defaultdict
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from gpuwatch.analyze.inputs import DumpFile, Inputs, Rejected, Tell
from gpuwatch.formats.dumps.entries import NotADumpError, parse_dump
from gpuwatch.formats.dumps.rings import Call, Ring, disagreements, reduce_dump
from gpuwatch.formats.dumps.series import DumpedJob, RankDump, place_of, sort_into_jobs
from gpuwatch.formats.files import MAX_DOCUMENT, open_content
from gpuwatch.model.errors import UserError
from gpuwatch.system import workers

_NO_RANK = "a dump does not hold its rank, so its file's name must end in it, as in trace_3"


def read_jobs(inputs: Inputs, tell: Tell) -> list[DumpedJob]:
    """Reads the dumps in `inputs`, and sorts them into jobs.

    Files that can't be used are added to `inputs.rejected`.
    """
    series: dict[tuple[str, str], DumpedJob] = defaultdict(DumpedJob)
    for file, result in zip(inputs.dumps, _rings(inputs.dumps, (), tell), strict=True):
        place = place_of(file.path)
        if isinstance(result, UserError):
            matters = file.named or not isinstance(result, NotADumpError)
            inputs.rejected.append(Rejected(file.path, str(result), matters))
        elif place is None:
            inputs.rejected.append(Rejected(file.path, _NO_RANK, True))
        else:
            series[place.series].dumps[place.rank] = RankDump(file.path, result, file.written_at)
    for name, part in list(series.items()):
        size = part.stated_size
        for rank in [rank for rank in part.dumps if size and rank >= size]:
            reason = f"its name ends in {rank}, which is no rank of a job of {size}"
            inputs.rejected.append(Rejected(part.dumps.pop(rank).path, reason, True))
        if not part.dumps:
            del series[name]
    _claim_bad_files(inputs, series)
    jobs = sort_into_jobs(series.values())
    for job in jobs:
        _fetch_disagreements(job, {file.path: file for file in inputs.dumps}, tell)
    return jobs


def _claim_bad_files(inputs: Inputs, series: dict[tuple[str, str], DumpedJob]) -> None:
    """Counts an unreadable file as a damaged dump if it is named like the dumps beside it."""

    def among_dumps(path: str) -> bool:
        return (place := place_of(path)) is not None and place.series in series

    garbled = [log for log in inputs.logs if among_dumps(log.name) and not log.signs]
    inputs.logs = [log for log in inputs.logs if not among_dumps(log.name) or log.signs]
    inputs.rejected += [Rejected(log.name, "it is cut off or damaged", True) for log in garbled]
    for number, file in enumerate(inputs.rejected):
        if (place := place_of(file.path)) and place.series in series:
            series[place.series].unreadable[place.rank] = not file.empty
            reason = file.reason if file.matters or file.empty else "it is cut off or damaged"
            inputs.rejected[number] = file._replace(matters=True, reason=reason)


def _fetch_disagreements(job: DumpedJob, files: dict[str, DumpFile], tell: Tell) -> None:
    """Reads dumps again if the ranks disagree on a call whose entry the first pass did not keep."""
    wanted = disagreements(dump.ring for dump in job.dumps.values())
    lacking = [rank for rank, dump in job.dumps.items() if not _has(dump.ring, wanted)]
    again = _rings([files[job.dumps[rank].path] for rank in lacking], wanted, tell)
    for rank, ring in zip(lacking, again, strict=True):
        if isinstance(ring, Ring):
            job.dumps[rank] = job.dumps[rank]._replace(ring=ring)


def _has(ring: Ring, wanted: Sequence[Call]) -> bool:
    kept = {((e.backend, e.group), e.seq) for e in ring.entries if not e.p2p} if wanted else ()
    return all(call in kept for call in wanted if call[0] in ring.calls)


def _rings(files: Sequence[DumpFile], wanted: Sequence[Call], tell: Tell) -> list[Ring | UserError]:
    results: dict[int, Ring | UserError] = {}
    for index, result in workers.isolated(functools.partial(_ring, wanted=wanted), files):
        if isinstance(result, Ring):  # every rank lists the same large groups, so share the text
            result = replace(result, members={n: sys.intern(t) for n, t in result.members.items()})
        results[index] = result
        tell("Reading dumps", f"{len(results)} of {len(files)}")
    return [results[index] for index in range(len(files))]


def _ring(file: DumpFile, wanted: Sequence[Call]) -> Ring:
    if (raw := file.data) is None:
        try:
            with open(file.path, "rb") as source:
                # An uncompressed pickle can be read directly, with no extra copy.
                plain = source.peek(1)[:1] == b"\x80"
                small = os.fstat(source.fileno()).st_size <= MAX_DOCUMENT
                raw = source.read() if plain and small else open_content(source).whole()
        except OSError as error:
            raise UserError(error.strerror) from None
    workers.limit(len(raw))
    ring = reduce_dump(parse_dump(raw, pickled=file.pickled), wanted)
    try:
        msgspec.msgpack.encode(ring)
    except (ValueError, OverflowError):
        raise UserError("it holds text or numbers that no recorder writes") from None
    return ring
