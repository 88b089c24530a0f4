"""Takes this host's snapshot, and says whether its ranks have been watched for long enough."""

import os
from collections.abc import Mapping, Sequence

from gpuwatch.diagnosis.hangs.policy import longest_watch
from gpuwatch.formats.snapshots.packing import Packer
from gpuwatch.formats.snapshots.schema import Rank, Snapshot
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.report import Report
from gpuwatch.model.stacks import ProcessStack
from gpuwatch.model.text import digest
from gpuwatch.system import procfs

_MARGIN = 1.1


def take(
    report: Report,
    jobs: Sequence[JobState],
    now: float,
    stall_after: float,
    fresh: Mapping[str, Sequence[ProcessStack]],
) -> Snapshot:
    """A snapshot of what is in `report`.

    A job's stacks come from `fresh`, by job id, or else from the job's open hang incident.
    """
    listed = {job.id: job for job in report.jobs}
    incidents = tuple(incident for incident in report.incidents if not incident.resolved_at)
    stacks = {i.job: i.stacks for i in incidents if i.is_about_a_hang}
    packer = Packer(now)
    parts = tuple(
        packer.job(job, fresh.get(job.id) or stacks.get(job.id, ()), listed[job.id].pace)
        for job in jobs
        if job.id in listed and not job.solo
    )
    # Hangs are left out, to be judged again with every host in view. A mismatch is kept, as its
    # calls may be too old to be in the snapshot.
    kept = (
        i
        for i in incidents
        if i.event or not i.is_about_a_hang or i.kind is Kind.COLLECTIVE_MISMATCH
    )
    machine = f"{procfs.boot_id()} {os.readlink('/proc/self/ns/pid')}"
    return Snapshot(
        host=report.host,
        machine=digest(machine),
        time=report.time,
        stall_after=stall_after,
        sources=report.sources,
        gpus=report.gpus,
        incidents=tuple(kept),
        frames=tuple(packer.frames),
        calls=tuple(packer.calls),
        groups=tuple(packer.groups),
        jobs=parts,
        ports=report.ports,
    )


def undecided(snapshot: Snapshot) -> set[object]:
    """A token for each rank that is quiet, but has not been for long enough to judge.

    A token disappears when its rank moves.
    """
    sampled: set[object] = {
        job.id for job in snapshot.jobs if job.pace.pending or job.pace.sampling
    }
    return sampled | {
        (rank.pid, max(rank.entries, default=(None,))[0])
        for job in snapshot.jobs
        for rank in job.ranks
        if rank.activity and not rank.ended and not _long_quiet(rank, snapshot.stall_after)
        if not job.bare or (rank.gpu_mode and rank.gpu_mode[0] == "spins")
    }


def has_gaps(snapshot: Snapshot) -> bool:
    """Whether a quiet rank's latest samples are too few to judge it by, as after a slow tick."""
    recent = snapshot.stall_after
    for rank in (rank for job in snapshot.jobs for rank in job.ranks if not rank.ended):
        ages = [age for age, *_ in rank.activity]
        own = [age for age in ages if age <= recent]
        if max(ages, default=0.0) > recent and (not own or max(own) - min(own) < recent / 2):
            return True
    return False


def _long_quiet(rank: Rank, stall_after: float) -> bool:
    watched, margin = rank.activity[0][0], _MARGIN
    # Set-up and GPU kernels can be slow. With no unfinished recorder entry, only watching shows how
    # long they have lasted.
    held = rank.awaits_gpu is not False or (rank.on_gpu and rank.call is not None)
    if held and all(done for *_, done in rank.entries):
        return watched > longest_watch(stall_after)
    quiet = min((age for _, _, _, age, _ in rank.entries), default=0.0)
    # A recorder's entry tells how long its wait has lasted. Any other wait has to be timed by
    # watching it.
    dated = rank.call is None or not all(done for *_, done in rank.entries)
    enough = stall_after / 2 if dated and quiet > margin * stall_after else stall_after
    return watched > margin * enough
