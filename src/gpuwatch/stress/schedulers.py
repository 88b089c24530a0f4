"""Whether a scheduler, such as Slurm, hands out this machine's GPUs.

A scheduler gives a GPU to a job long before the job opens it, and nothing on the GPU shows that.
"""

import contextlib
import os

from gpuwatch.system import procfs

_AGENTS = {
    "slurmd": "Slurm",
    "slurmstepd": "Slurm",
    "kubelet": "Kubernetes",
    "k3s-agent": "Kubernetes",
    "k3s-server": "Kubernetes",
    "kubelite": "Kubernetes",
    "pbs_mom": "PBS",
    "sbatchd": "LSF",
    "sge_execd": "Grid Engine",
    "condor_startd": "HTCondor",
}
_VARIABLES = {
    "SLURM_JOB_ID": "Slurm",
    "KUBERNETES_SERVICE_HOST": "Kubernetes",
    "PBS_JOBID": "PBS",
    "LSB_JOBID": "LSF",
}


def scheduler() -> str | None:
    """The name of the scheduler that runs on this machine or started this process, if any."""
    if own := next((name for key, name in _VARIABLES.items() if key in os.environ), None):
        return own
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            if name := _AGENTS.get(procfs.stat(pid).name):
                return name
    return None


def is_in_allocation() -> bool:
    """Whether this process is in a scheduler's job, so that the GPUs that it sees are its own."""
    if "SLURM_SCRIPT_CONTEXT" in os.environ:
        return False  # a prolog or an epilog, which sees every job's GPUs
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        # A pod that watches the whole node is given "all". A pod that asked for GPUs is given their
        # ids.
        return os.environ.get("NVIDIA_VISIBLE_DEVICES") != "all"
    return any(key in os.environ for key in _VARIABLES)
