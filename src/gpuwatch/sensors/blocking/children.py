"""Waits for a child process."""

import contextlib

from gpuwatch.model.obstacles import Blocker, Obstacle
from gpuwatch.sensors.blocking.subjects import Process, Step, Thread
from gpuwatch.system import procfs


def wait_for_child(thread: Thread, call: procfs.Syscall) -> Step | None:
    if call.name in ("wait4", "waitid"):
        wanted = call.arguments[call.name == "waitid"] & 0xFFFFFFFF
    elif waiting := thread.frame_in("/subprocess.py", "_wait", "_communicate") or thread.frame_in(
        "/multiprocessing/popen_fork.py", "wait"
    ):
        wanted = int(thread.text(thread.self_of(waiting).get("pid")) or 0)
    else:
        return None
    return for_child(thread.process, wanted, timed=call.name not in ("wait4", "waitid"))


def for_child(process: Process, wanted: int, *, timed: bool) -> Step | None:
    """The wait for the child that the process knows as `wanted`, or else for its newest child.

    None if that child has ended. The wait is then for its output, which another process holds open.
    """
    children = process.host.children(process.pid)
    named = [child for child in children if _own_pid(child, process) == wanted]
    if named and process.host.stats[named[0]].state == "Z":
        return None
    return Step(
        Obstacle(Blocker.CHILD, timed=timed), process.host.first_of(named or reversed(children))
    )


def _own_pid(child: int, parent: Process) -> int | None:
    """The child's pid as its parent sees it, which inside a container is not the host's."""
    with contextlib.suppress(OSError, IndexError):
        depth = len(procfs.fields(f"/proc/{parent.pid}/status")["NSpid"].split())
        return int(procfs.fields(f"/proc/{child}/status")["NSpid"].split()[depth - 1])
    return None
