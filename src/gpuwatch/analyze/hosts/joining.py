"""Works out which hosts' parts are one job. Better apart than wrongly compared."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from gpuwatch.formats.snapshots.schema import JobPart, Snapshot
from gpuwatch.model.jobs import LOOPBACK

_NUMERIC = re.compile(r"[\d.]+|.*:.*")


class Part(NamedTuple):
    snapshot: Snapshot
    job: JobPart


def join(snapshots: Iterable[Snapshot]) -> list[list[Part]]:
    parts = [Part(snapshot, job) for snapshot in snapshots for job in snapshot.jobs]
    jobs = [[part] for part in parts if _is_whole([part])]
    for alike in _by(_meeting, (part for part in parts if not _is_whole([part]))):
        certain = [job for same in _by(_origin, alike) for job in _without_doubles(same)]
        jobs += [job for job in certain if _is_whole(job)]
        rest = [job for job in certain if not _is_whole(job)]
        together = [part for job in rest for part in job]
        jobs += [together] if len(rest) > 1 and _could_be_one(together) else rest
    return jobs


def _by(key: Callable[[JobPart], Hashable], parts: Iterable[Part]) -> list[list[Part]]:
    found = defaultdict(list)
    for part in parts:
        found[key(part.job)].append(part)
    return list(found.values())


def _is_whole(parts: Sequence[Part]) -> bool:
    return sum(len(part.job.ranks) for part in parts) >= (parts[0].job.world_size or 0)


def _meeting(job: JobPart) -> Hashable:
    place = job.address.rpartition(":")[2] if job.address else job.slurm_job or job.name
    return job.world_size, place, job.run


def _origin(job: JobPart) -> Hashable:
    # Unrelated hosts all have a loopback, so such an address alone joins nothing.
    loopback = LOOPBACK.match(job.address or "127.")
    return job.address, job.slurm_job, (job.name, job.user) if loopback else None


def _fit(parts: Sequence[Part]) -> bool:
    numbers = [rank.rank for part in parts for rank in part.job.ranks]
    known = [number for number in numbers if number is not None]
    return len(known) == len(set(known)) and len(numbers) <= (parts[0].job.world_size or 0)


def _without_doubles(parts: list[Part]) -> list[list[Part]]:
    """Splits parts that both have the same rank number, since they must be different jobs."""
    if _fit(parts):
        return [parts]
    by_command = _by(lambda job: (job.user, job.command), parts)
    return [job for same in by_command for job in ([same] if _fit(same) else [[p] for p in same])]


def _could_be_one(parts: Sequence[Part]) -> bool:
    """Whether two rendezvous addresses may be the same.

    Hosts may spell one as localhost, a short name, a full name or a number.
    """
    jobs = [part.job for part in parts]
    hosts = {(job.address or "").rpartition(":")[0] for job in jobs}
    outside = {host for host in hosts if not LOOPBACK.match(host)}
    numbers = set(filter(_NUMERIC.fullmatch, outside))
    return (
        _fit(parts)
        and len({(job.name, job.user) for job in jobs}) == 1
        and len({job.slurm_job for job in jobs} - {None}) < 2
        and len(numbers) < 2
        and len({host.partition(".")[0] for host in outside - numbers}) < 2
    )
