"""How far each rank has come, in terms that can be compared across hosts."""

from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.progress import GroupProgress, JobProgress, RankProgress
from gpuwatch.model.text import digest


def cluster_job(job: JobState) -> str:
    """An id for the job that is the same on all its hosts.

    A job whose ranks are all on this host keeps its own id, as unrelated jobs all have their
    rendezvous at localhost:29500.
    """
    if (job.world_size or 0) <= len(job.ranks):
        return job.id
    meeting = job.origin.address or job.origin.slurm_job or job.name
    return digest(repr((meeting, job.origin.run, job.world_size)))


def job_progress(job: JobState, now: float) -> JobProgress:
    ranks = (_rank(r.rank, r, now) for r in job.ranks if r.rank is not None and r.death is None)
    return JobProgress(cluster_job(job), tuple(ranks))


def _rank(number: int, rank: RankState, now: float) -> RankProgress:
    enqueued: dict[tuple[str, str], int] = {}
    unfinished: dict[tuple[str, str], int] = {}
    waited = dict.fromkeys(rank.groups, 0.0)
    for entry in rank.collectives:
        key = entry.group, entry.backend
        if not entry.p2p and not entry.piece:
            enqueued[key] = entry.seq
            if not entry.done:
                unfinished.setdefault(key, entry.seq)
        if not entry.done and rank.state != "stopped":
            since = max(entry.at, rank.completed_at.get(entry.group, entry.at))
            waited[entry.group] = max(waited.get(entry.group, 0.0), round(now - since, 1))
    progress = (
        GroupProgress(*key, seq, unfinished.get(key, seq + 1) - 1) for key, seq in enqueued.items()
    )
    return RankProgress(number, tuple(progress), waited)
