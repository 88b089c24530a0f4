"""A job's name as its owner would give it."""

import contextlib
import os
import re
from collections.abc import Sequence

from gpuwatch.model.jobs import RankState
from gpuwatch.model.stacks import is_user_frame
from gpuwatch.sensors.jobs import commands
from gpuwatch.system import procfs

_WORKER = re.compile(r"multiprocessing|^(VLLM|sglang)::")
# Ray Train runs its workers in a folder that is named after the run.
_RAY_RUN = re.compile(r"/artifacts/(?:[\d_-]+/)?([^/]+)(?:/working_dirs/[^/]+)?$")


def telling_arguments(pid: int, ancestors: Sequence[int]) -> list[str]:
    """The command line to name a job by.

    An ancestor's is used if the process is a spawned worker or has set a process title, as its own
    command line then says nothing about the job.
    """
    arguments = procfs.arguments(pid)
    for ancestor in ancestors[:3]:
        if ancestor > 1 and any(map(_WORKER.search, arguments)):
            with contextlib.suppress(OSError):
                arguments = procfs.arguments(ancestor)
    return arguments


def name_of(pid: int, arguments: Sequence[str], rank: RankState) -> str:
    name = commands.short_name(arguments)
    with contextlib.suppress(OSError):
        if name.startswith("ray::"):
            return _ray_name(pid, rank) or name
        if name == "ipykernel_launcher":
            return (
                os.path.basename(procfs.environment(pid).get("JPY_SESSION_NAME", "")) or "notebook"
            )
    if name == "vllm" and "serve" in arguments[:-1]:
        model = arguments[arguments.index("serve") + 1].rstrip("/")
        return "vllm serve" + f" {os.path.basename(model)}" * (not model.startswith("-"))
    return name


def _ray_name(pid: int, rank: RankState) -> str | None:
    if run := _RAY_RUN.search(os.readlink(f"/proc/{pid}/cwd")):
        return run[1]
    frames = rank.last_collective.frames if rank.last_collective else rank.frames
    return next(
        (os.path.basename(f.file or "") for f in reversed(frames) if is_user_frame(f)), None
    )
