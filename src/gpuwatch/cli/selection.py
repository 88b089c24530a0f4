"""Finds the job that a pid belongs to."""

from msgspec.structs import replace

from gpuwatch import config
from gpuwatch.engine.loop import Engine
from gpuwatch.engine.view import View
from gpuwatch.model.errors import UserError
from gpuwatch.model.jobs import JobState
from gpuwatch.model.progress import Measures
from gpuwatch.sensors.jobs.sources import PERMISSION_REMEDY
from gpuwatch.sensors.jobs.tracker import Followed
from gpuwatch.service.client import ask
from gpuwatch.service.protocol import Request
from gpuwatch.system import procfs
from gpuwatch.system.memory import Memory


def served_instead(pid: int) -> Measures | None:
    """The daemon's measures of the process's job, if this user may not read the process.

    None if the user may read it. Raises UserError if there is no such process, or if the daemon
    can't help either.
    """
    try:
        Memory(pid)
    except PermissionError:
        pass
    except OSError:
        raise UserError(f"there is no process with pid {pid}") from None
    else:
        return None
    if served := ask(config.socket_paths(), Request("measures"), Measures):
        lineage = {pid, *procfs.ancestors(pid)}
        jobs = tuple(
            job
            for job in served.report.jobs
            if any(r.pid in lineage or pid in procfs.ancestors(r.pid or 0) for r in job.ranks)
        )
        if jobs:
            ids = {job.id for job in jobs}
            incidents = tuple(i for i in served.report.incidents if i.job in ids)
            return replace(served, report=replace(served.report, jobs=jobs, incidents=incidents))
    raise UserError(f"no permission to read pid {pid}. {PERMISSION_REMEDY}")


def jobs_of(view: View, pid: int) -> list[JobState]:
    """The jobs of which the process is a rank, a rank's child or the launcher."""
    return [
        job
        for job in view.jobs
        if job.root == pid
        or any(pid in (r.pid, *r.children, *procfs.ancestors(r.pid)) for r in job.processes)
    ]


def focus(engine: Engine, pid: int) -> None:
    """Makes the engine watch the process as a job of its own, if it is in no other job.

    A bare job that has only one process does not count as another job.
    """
    found = jobs_of(engine.view, pid)
    if all(job.bare and len(job.processes) == 1 for job in found):
        engine.follow(pid, Followed())
        engine.run(lambda _: True, patient=False)
