"""Waits for a key in one of torch.distributed's stores."""

from gpuwatch.model.obstacles import Blocker, Obstacle
from gpuwatch.sensors.blocking.scope import Scope
from gpuwatch.sensors.blocking.subjects import Step, Thread
from gpuwatch.sensors.cpython.instances import type_name
from gpuwatch.system.procfs import Syscall


def wait_for_key(thread: Thread, call: Syscall) -> Step | None:
    """The thread's wait for a key in a store, if it is in one.

    The store's methods are native, so the key is read from the source line that calls them.
    """
    if not thread.py_frames or (python := thread.process.interpreter) is None:
        return None
    scope = Scope(thread, python, thread.py_frames[0])
    for owner, arguments in scope.calls("get", "wait", "multi_get"):
        kind = type_name(python.objects, owner)
        if kind.startswith("torch.") and kind.endswith("Store"):
            key = scope.text(arguments[0]) if arguments else None
            return Step(Obstacle(Blocker.STORE_KEY, key and key[:200]))
    return None
