"""Works out which hosts' parts are one job.

When in doubt it keeps parts apart, which is better than comparing the ranks of unrelated jobs.
"""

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
    # Every host has the same loopback address, so parts that meet there must also share a name and
    # a user to be joined.
    loopback = LOOPBACK.match(job.address or "127.")
    return job.address, job.slurm_job, (job.name, job.user) if loopback else None


def _fit(parts: Sequence[Part]) -> bool:
    numbers = [rank.rank for part in parts for rank in part.job.ranks]
    known = [number for number in numbers if number is not None]
    return len(known) == len(set(known)) and len(numbers) <= (parts[0].job.world_size or 0)


def _without_doubles(parts: list[Part]) -> list[list[Part]]:
    """Splits up parts that have a rank number in common, since they must be different jobs."""
    if _fit(parts):
        return [parts]
    by_command = _by(lambda job: (job.user, job.command), parts)
    return [job for same in by_command for job in ([same] if _fit(same) else [[p] for p in same])]


def _could_be_one(parts: Sequence[Part]) -> bool:
    """Whether the parts may be one job, although their rendezvous addresses differ.

    Hosts may spell one address as localhost, a short name, a full name or an IP address.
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
