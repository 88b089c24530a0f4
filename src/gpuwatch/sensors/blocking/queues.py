"""Waits for what another process sends through one of multiprocessing's queues or pipes."""

from msgspec.structs import replace

from gpuwatch.model import frames
from gpuwatch.model.obstacles import Blocker, Obstacle
from gpuwatch.sensors.blocking import ended
from gpuwatch.sensors.blocking.files import wait_on_file
from gpuwatch.sensors.blocking.subjects import Step, Thread
from gpuwatch.sensors.cpython.interpreter import PyFrame
from gpuwatch.system import descriptors
from gpuwatch.system.procfs import Syscall

_UNTIMED = ("read", "futex")  # the system calls in which a queue waits if it is given no timeout


def wait_on_queue(thread: Thread, call: Syscall) -> Step | None:
    """The wait on a multiprocessing queue.

    Forked processes all hold both ends of its pipe, so the descriptors don't show who should write.
    """
    if not (reads := _reads(thread)):
        return None
    plain = wait_on_file(thread, call)
    if plain and plain.obstacle.kind is Blocker.SOCKET and plain.obstacle.target:
        return plain  # a connection over the network
    threads = any(other.runs_own_code for other in thread.others())
    timed = call.name not in _UNTIMED
    link = Obstacle(Blocker.SIGNAL, thread.method_name(reads[-1]), timed=timed)
    children = (child for child in thread.process.children() if child.frames)
    feeders = [child for child in children if not frames.waits_for_requests(child.frames)]
    # A child that waits on a queue itself has nothing to send, so any other explains more.
    feeder = min(feeders, key=lambda child: bool(_reads(child)), default=None)
    # A process that multiprocessing started may be fed by its parent.
    is_fed = thread.process.is_a_worker
    if dead := ended.child(thread):
        alone = feeder is None and not is_fed and not threads
        return Step(replace(link, ended=dead, nobody_left=alone, for_requests=is_fed))
    unfed = not is_fed and not (threads and feeders) and all(map(_only_waits, feeders))
    if unfed and plain and _is_private(thread, plain):
        link = replace(link, for_requests=not threads, in_vain=thread.is_alone)
        return Step(replace(link, nobody_left=_only_waits(thread)))
    if feeder is not None:
        return Step(replace(link, presumed=True), feeder)
    return Step(replace(link, for_requests=not threads))


def _reads(thread: Thread) -> list[PyFrame]:
    """The frames in which the thread reads a queue or a pipe. A Manager's proxy is not counted."""
    above = thread.py_frames[: sum(1 for _ in frames.on_top(thread.frames))]
    reads = [
        each
        for each in above
        if "/multiprocess" in each.code.file and frames.shows("reads_a_queue", [each.frame])
    ]
    return [] if thread.frame_in("/managers.py", "_callmethod") else reads


def _is_private(thread: Thread, plain: Step) -> bool:
    """Whether the queue's pipe is open only in the thread's process and in its descendants."""
    process, pipe = thread.process, plain.obstacle.target or ""
    others = process.host.stats.keys() - set(process.host.family(process.pid))
    return pipe.startswith("pipe:") and not any(descriptors.openers(pipe, others))


def _only_waits(thread: Thread) -> bool:
    """Whether its process does nothing but wait, with no timeout, on a multiprocessing queue."""
    call = thread.syscall()
    in_queue = any(each.code.file.endswith("/queues.py") for each in _reads(thread))
    return in_queue and call is not None and call.name in _UNTIMED and thread.is_alone
