"""Waits for what another process sends through one of multiprocessing's queues or pipes."""

from msgspec.structs import replace

from gpuwatch.model import frames
from gpuwatch.model.obstacles import Blocker, Obstacle
from gpuwatch.sensors.blocking import ended
from gpuwatch.sensors.blocking.files import wait_on_file
from gpuwatch.sensors.blocking.subjects import Step, Thread
from gpuwatch.system.procfs import Syscall


def wait_on_queue(thread: Thread, call: Syscall) -> Step | None:
    """The wait on a multiprocessing queue.

    Forked processes all hold both ends of its pipe, so the descriptors don't show who should write.
    """
    above = thread.py_frames[: sum(1 for _ in frames.on_top(thread.frames))]
    reads = [
        each
        for each in above
        if "/multiprocess" in each.code.file and frames.shows("reads_a_queue", [each.frame])
    ]
    if not reads or thread.frame_in("/managers.py", "_callmethod"):
        return None
    if (
        (plain := wait_on_file(thread, call))
        and plain.obstacle.kind is Blocker.SOCKET
        and plain.obstacle.target
    ):
        return plain  # a connection over the network
    threads = any(other.runs_own_code for other in thread.others())
    timed = call.name not in ("read", "futex")
    link = Obstacle(Blocker.SIGNAL, thread.method_name(reads[-1]), timed=timed)
    children = (child for child in thread.process.children() if child.frames)
    feeder = next((c for c in children if not frames.waits_for_requests(c.frames)), None)
    # A process that multiprocessing started may be fed by its parent.
    is_fed = thread.process.main.frame_in("/multiprocessing/process.py", "_bootstrap") is not None
    if dead := ended.child(thread):
        alone = feeder is None and not is_fed and not threads
        return Step(replace(link, ended=dead, nobody_left=alone, for_requests=is_fed))
    if feeder is not None:
        return Step(replace(link, presumed=True), feeder)
    return Step(replace(link, for_requests=not threads))
