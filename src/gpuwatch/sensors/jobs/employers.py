"""The Python programs that a process works for, as a server's engine works for its front end."""

import contextlib
import os
import signal
from collections.abc import Mapping, Sequence

from gpuwatch.model.jobs import Death
from gpuwatch.system import procfs

_DEEPEST = 3


def employers_of(pid: int) -> list[procfs.Stat]:
    """The ancestors that share the process's group, program and stderr, its parent first.

    A notebook's server or a scheduler is left out, as it gives each child a process group of its
    own.
    """
    found: list[procfs.Stat] = []
    with contextlib.suppress(OSError):
        own = _setting(pid)
        for ancestor in procfs.ancestors(pid)[:_DEEPEST]:
            if _setting(ancestor) != own:
                break
            found.append(procfs.stat(ancestor))
    return found


def _setting(pid: int) -> tuple[object, ...]:
    return os.getpgid(pid), *(os.readlink(f"/proc/{pid}/{name}") for name in ("exe", "fd/2"))


def is_missed(
    death: Death, above: Sequence[int], deaths: Mapping[int, Death | None], *, complained: bool
) -> bool:
    """Whether a process was killed from outside, while its parent, `above[0]`, still needed it.

    `complained` says that the job has logged the loss of a process. That stands in for an error
    status from the parent, as vLLM exits with 0 even then.
    """
    if death.code != -signal.SIGKILL or not above:
        return False
    if (end := deaths.get(above[0])) is None:
        return True
    return end.at >= death.at and (complained or 0 < (end.code or 0) <= 128)
