"""Waits that may end at another host, where a rank can be at work without this one seeing it."""

import os

from gpuwatch.diagnosis.hangs.waits import heads
from gpuwatch.model.hangs import Certainty, Reason
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.kinds import Kind
from gpuwatch.model.obstacles import Blocker

# Another host can end these waits, over the network or through a shared file system.
_SHARED = (Blocker.SOCKET, Blocker.MISSING_FILE, Blocker.LOCK_FILE, Blocker.FILE_LOCK)
# These only wait for work that they have started outside their own process tree.
_REMOTE_CONTROLS = {
    *("srun", "sbatch", "salloc", "ssh", "pdsh", "mpirun", "mpiexec"),
    *("kubectl", "docker", "podman", "ray"),
}


def is_unseen(job: JobState, reason: Reason) -> bool:
    """Whether a healthy rank that is out of view would explain all that is seen here."""
    sure = reason.certainty in (Certainty.PROVED, Certainty.IS_WORK)
    if sure or not job.evidence.is_sampled or reason.kind is Kind.COLLECTIVE_MISMATCH:
        return False
    if job.solo:
        return any(map(_is_gathering_nodes, job.live))
    if reason.kind is Kind.DEADLOCK or (job.world_size or 0) <= len(job.ranks):
        return False
    return all(map(_may_await_a_peer, reason.ranks))


def may_be_at_work(job: JobState, reason: Reason) -> bool:
    """Of an unseen wait. A rank that does not come to a rendezvous on loopback never started.

    It may be out of view all the same, if a launcher gave each rank a `gpuwatch run` of its own.
    """
    starting = reason.wait is not None and reason.wait.is_starting
    apart = job.root is not None and bool(job.origin.run or job.origin.slurm_job)
    return apart or not (starting and (job.origin.is_loopback or job.origin.address is None))


def works_elsewhere(job: JobState) -> bool:
    """A command, such as `srun ...`, that is idle here because its work is done somewhere else."""
    holders = (link.holder for rank in job.live for link in rank.obstacles)
    own = os.path.basename(job.command.partition(" ")[0])
    return not _REMOTE_CONTROLS.isdisjoint([own, *(h.executable for h in holders if h)])


def _is_gathering_nodes(rank: RankState) -> bool:
    """torchrun's agent waits for the other nodes before it starts its ranks, and after they end."""
    return any(
        "/torch/distributed/elastic/" in (frame.file or "")
        and frame.function in ("_rendezvous", "_exit_barrier")
        for frame in rank.frames
    )


def _may_await_a_peer(rank: RankState) -> bool:
    if rank.death is not None or rank.state == "stopped":
        return False
    if rank.thrown and (rank.thrown.uncaught or rank.thrown.in_cleanup):
        return False
    calls = (rank.call is not None and not rank.call.is_exit) or bool(heads(rank))
    on_gpu = bool(rank.awaits_gpu) or rank.gpu_mode == "spins"
    # A loop that keeps waking may be polling a store or a shared folder for another host's result.
    recent = rank.activity[-8:]
    polls = len({sample.wakeups for sample in recent}) > max(2, len(recent) // 2)
    return calls or on_gpu or polls or any(link.kind in _SHARED for link in rank.obstacles)
