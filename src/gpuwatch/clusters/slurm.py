"""A Slurm job's nodes, reached through one more step of that job."""

import os
import re
from collections.abc import Sequence

from gpuwatch.analyze.hosts import hostlist
from gpuwatch.clusters.cluster import LAUNCH, JobEndedError, Layout, Sender, ask
from gpuwatch.model.errors import UserError
from gpuwatch.system.helpers import helper_command

# The Slurm variables that are passed on. Any other describes the caller's own job or options, which
# the new step must not inherit.
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_SLURMS = "SLURM_", "SRUN_", "SQUEUE_"


class Slurm:
    noun = "node"

    def __init__(self, job: str) -> None:
        if not re.fullmatch(r"\d+([_+]\d+)?", job, re.ASCII):
            raise UserError(f"{job!r} is not a Slurm job id, such as 4242 or 4242_7")
        self._job, self.title = job, f"Slurm job {job}"
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if name in _KEPT or not name.startswith(_SLURMS)
        }

    def look(self, flags: Sequence[str], limit: float | None) -> Layout:
        number, nodes = self._allocation()
        size = len(nodes)
        step = (
            *("srun", f"--jobid={number}", "--overlap", "--job-name=gpuwatch", "--chdir=/"),
            *(f"--nodes={size}", f"--ntasks={size}", "--ntasks-per-node=1", "--cpus-per-task=1"),
            *("--mem=0", "--mpi=none", "--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=0"),
            *("--no-kill", f"--immediate={LAUNCH}"),
            *([] if limit is None else [f"--time={int(limit) // 60 + 1}"]),
        )
        own = (*helper_command("gpuwatch"), "snapshot", "--for-slurm-job", number, *flags)
        return Layout([Sender((*step, *own), frozenset(nodes))])

    def _allocation(self) -> tuple[str, list[str]]:
        """The id and the nodes of the job's allocation. Each task of a job array has its own id."""
        job = self._job
        command = ["squeue", "--noheader", f"--jobs={job}", "--format=%A|%T|%N"]
        printed, said = ask(command, self.environment)
        if printed is None and "Invalid job id" not in said:
            raise UserError(f"can't ask Slurm about job {job}: {said}")
        rows = [line.split("|") for line in (printed or b"").decode(errors="replace").split()]
        if not (rows := [row for row in rows if len(row) == 3]):
            raise JobEndedError(f"Slurm has no running job {job}")
        if len(rows) > 1:
            raise UserError(
                f"job {job} has several parts; name one as squeue does, such as {job}_0"
            )
        number, state, nodes = rows[0]
        if state != "RUNNING":
            raise JobEndedError(f"job {job} is {state.lower()}, not running")
        return number, hostlist.expand(nodes)

    def remedy(self, complaint: str) -> str:
        return "The job must be yours, its nodes up, and gpuwatch at the same path on them."
