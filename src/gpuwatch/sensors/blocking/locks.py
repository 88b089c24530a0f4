"""Who holds one of Python's own locks. Most record no owner, so the code around them is read."""

import struct

from msgspec.structs import replace

from gpuwatch.model.obstacles import Blocker, Ended, Obstacle
from gpuwatch.sensors.blocking.scope import Scope
from gpuwatch.sensors.blocking.subjects import Process, Step, Thread
from gpuwatch.sensors.cpython.instances import attributes, type_name
from gpuwatch.sensors.cpython.interpreter import Interpreter
from gpuwatch.system import procfs

# The offset of the owner in an RLock and in a SemLock. In a SemLock, the count and the maximum
# value follow it.
_OWNER = 24
_MOST_THREADS, _MOST_FRAMES = 64, 24


def wait_on_lock(thread: Thread, call: procfs.Syscall) -> Step | None:
    """The thread's wait for a Python lock. None if the lock or its holder can't be found."""
    if call.name != "futex" or not thread.py_frames or not (python := thread.process.interpreter):
        return None
    scope = Scope(thread, python, thread.py_frames[0])
    wanted = [address for address, _ in scope.calls("acquire", "__enter__")]
    link = Obstacle(Blocker.LOCK, timed=bool(call.arguments[3]), forked=thread.process.stat.forked)
    for address in (*wanted, *next(scope.entered(), ())):
        lock = attributes(python.objects, address).get("_semlock", address)
        match type_name(python.objects, lock):
            case "_thread.lock" if not thread.py_frames[0].code.file.endswith("/threading.py"):
                step = _in_a_with_block(thread, python, lock, link)
            case "_thread.RLock":
                step = _owned(thread.process, python.objects.memory.word(lock + _OWNER), link)
            case "_multiprocessing.SemLock":
                step = _shared(thread, lock, replace(link, target=_shared_name(thread)))
            case _:
                step = None
        if step is not None:
            return step
    return None


def _in_a_with_block(thread: Thread, python: Interpreter, lock: int, link: Obstacle) -> Step | None:
    """The wait for whichever thread holds the lock in a `with` block, if any does.

    That can be the waiting thread itself, as a signal handler or a finaliser may interrupt such a
    block.
    """
    for holder in (thread, *thread.others()[:_MOST_THREADS]):
        for frame in holder.py_frames[:_MOST_FRAMES]:
            _, *around = list(Scope(holder, python, frame).entered()) or [[]]
            if any(lock in taken for taken in around):
                return Step(link, holder, frame.frame if holder == thread else None)
    return None


def _owned(process: Process, owner: int, link: Obstacle) -> Step | None:
    for tid, thread in process.python.items():
        if thread.pthread == owner:
            return Step(link, Thread(process, tid))
    gone = Ended(
        "holder",
        "the thread that took it " + ("did not survive the fork" if link.forked else "has ended"),
    )
    return Step(replace(link, ended=gone, nobody_left=True)) if owner else None


def _shared(thread: Thread, lock: int, link: Obstacle) -> Step | None:
    """The wait for whichever process holds a lock that is shared between processes.

    Each process counts its own holds in its copy of the lock object, and forked processes have that
    object at the same address, so each copy is read in turn.
    """
    own = thread.process
    (semaphore,) = struct.unpack("<Q", own.read(lock + 16, 8))
    path = next((m.path for m in procfs.mappings(own.pid) if m.start <= semaphore < m.end), None)
    greatest, name = struct.unpack("<i8xQ", own.read(lock + _OWNER + 12, 20))
    # A lock with a name is for spawned processes, whose copies are at other addresses, so its
    # holder can't be found.
    if path is None or greatest != 1 or name:
        return None
    for process in own.host.sharing(path, own.pid):
        if process.stat.stack_start != own.stat.stack_start:
            return None
        if process.read(lock + 16, 8) == own.read(lock + 16, 8):
            owner, count = struct.unpack("<Qi", process.read(lock + _OWNER, 12))
            if count > 0:
                # A process may wait on a lock that it holds itself, so that another process can
                # signal it by releasing the lock. That is no deadlock, so no holder is named.
                return None if process is own else _owned(process, owner, link)
    gone = Ended("holder", "the process that took it has ended")
    return Step(replace(link, ended=gone, nobody_left=True))


def _shared_name(thread: Thread) -> str:
    file = thread.py_frames[0].code.file
    package = file.partition("-packages/")[2].partition("/")[0]
    return f"{package}'s, shared between processes" if package else "shared between processes"
