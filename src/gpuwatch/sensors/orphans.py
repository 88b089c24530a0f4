"""Whether a process is a rank or worker that has outlived its launcher.

Names prove nothing, as a process can rename itself, so this goes by the variables and modules in
its memory. A process that a person started is never an orphan, whatever became of their shell.
"""

import os
import signal

from gpuwatch.sensors.target import Target
from gpuwatch.system import procfs
from gpuwatch.system.memory import UnreadableError

_REAPERS = ("systemd", "init", "tini", "docker-init", "dumb-init", "catatonit", "containerd-shim")
_RUN_ID = "TORCHELASTIC_RUN_ID"
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish")


def is_orphan(stat: procfs.Stat, first_parent: procfs.Stat | None) -> bool:
    """Whether the process is a rank or worker whose launcher has gone.

    `first_parent` is the parent that the process had when gpuwatch first saw it.
    """
    adopted = first_parent is not None and first_parent.pid != stat.parent
    reaped = bool(stat.parent) and _is_reaper(procfs.stat(stat.parent))
    if not adopted and not reaped and _RUN_ID not in procfs.environment(stat.pid):
        return False  # the usual case, and known without reading its memory
    target = Target(stat.pid, torch=False)
    env = target.environment()
    if _RUN_ID in env:
        return adopted or _lost_torchrun(stat, env)
    if _is_multiprocessing_child(target):
        return adopted or reaped
    launched = "LOCAL_RANK" in env or "OMPI_COMM_WORLD_RANK" in env or "PMI_RANK" in env
    # Two cases are not orphans, though they have a rank's variables: Lightning's rank 0, which the
    # user started, and a service, which is meant to be systemd's child.
    own = "LOCAL_RANK" in env and "RANK" not in env and env["LOCAL_RANK"] == "0"
    if not launched or own or env.get("SYSTEMD_EXEC_PID") == str(stat.pid) or _ignores_hangup(stat):
        return False
    if adopted:
        return first_parent is not None and first_parent.name not in _SHELLS
    return stat.parent == 1 and reaped and procfs.in_host_pid_namespace()


def _is_reaper(process: procfs.Stat) -> bool:
    # Pid 1 does not count if it runs Python: in a container it is often the launcher itself.
    return process.name.startswith(_REAPERS) or (process.pid == 1 and not _runs_python(process.pid))


def _runs_python(pid: int) -> bool:
    try:
        return "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except PermissionError:
        return False  # it is another user's process, so it is not this job's launcher


def _ignores_hangup(stat: procfs.Stat) -> bool:
    ignored = int(procfs.fields(f"/proc/{stat.pid}/status")["SigIgn"], 16)
    return bool(ignored >> (signal.SIGHUP - 1) & 1)


def _lost_torchrun(stat: procfs.Stat, env: dict[str, str]) -> bool:
    """Whether the torchrun agent that started the process has gone.

    While the agent lives, it is the first ancestor that does not share the process's run id.
    """
    for pid in procfs.ancestors(stat.pid):
        try:
            above = Target(pid, torch=False)
        except PermissionError:
            return _is_reaper(procfs.stat(pid))
        if _global(above, "torch.distributed.elastic.agent.server.api", "__name__"):
            return False
        if above.environment().get(_RUN_ID) != env[_RUN_ID]:
            # Other launchers imitate the run id, but only the real agent sets this variable.
            real = "TORCHELASTIC_USE_AGENT_STORE" in env and not above.python_problem
            return real or _is_reaper(procfs.stat(pid))
    return False


def _global(target: Target, module: str, name: str) -> int:
    try:
        return target.python.module_global(module, name) if target.python else 0
    except UnreadableError:
        return 0


def _is_multiprocessing_child(target: Target) -> bool:
    parent = _global(target, "multiprocessing.process", "_parent_process")
    return bool(parent) and parent != _global(target, "builtins", "None")
