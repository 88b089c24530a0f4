"""Waits in an event loop: the `await` at which its task is suspended, and what that awaits."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatch.model.frames import in_a_handler, shows
from gpuwatch.model.obstacles import Blocker, Obstacle, Party
from gpuwatch.model.stacks import is_stdlib, is_user_frame, user_frame
from gpuwatch.sensors.blocking import ended
from gpuwatch.sensors.blocking.children import for_child
from gpuwatch.sensors.blocking.files import wait_on_file
from gpuwatch.sensors.blocking.subjects import Step, Thread
from gpuwatch.sensors.blocking.wakers import wakers_of
from gpuwatch.sensors.blocking.workers import busy_worker
from gpuwatch.sensors.cpython import tasks
from gpuwatch.sensors.cpython.interpreter import PyFrame
from gpuwatch.system.procfs import Syscall

_AMONG_TASKS = ("/asyncio/queues.py", "/asyncio/locks.py")


def wait_in_event_loop(thread: Thread, call: Syscall) -> Step | None:
    python, loop = thread.process.interpreter, thread.python
    if python is None or loop is None or not tasks.is_polling(loop.frames):
        return None
    polled = wait_on_file(thread, call)
    # A socket with no name is ignored, as the loop uses one to wake itself.
    outside = polled if polled and polled.obstacle.target else None
    request = tasks.of_oldest_request(python, loop)
    stack = [each.frame for each in tasks.frames_of(request)]
    if in_a_handler(stack):
        outside = None  # the loop polls every client's socket, so none explains this handler
    elif not shows("runs_a_cell", stack):
        request = []
    if not (chain := request or tasks.of_main_task(python, loop)):
        return outside or Step(Obstacle(Blocker.SOCKET, own_alarm=True, timed=True))
    own = [task for task in chain if any(is_user_frame(each.frame) for each in task.frames)]
    frames = [each.frame for each in (own or chain)[-1].frames]
    named = [*filter(is_user_frame, frames)] or [f for f in frames if not is_stdlib(f.file or "")]
    # A cell's own frame is called "<module>", so the coroutine that it awaits gives the name.
    name = next((f.function for f in reversed(named) if f.function != "<module>"), "cell")
    name = name if named else None
    holder = Party(
        thread.process.pid, thread.process.program, frame=user_frame(frames), task=name or "?"
    )
    awaited = tasks.awaited_call(chain[-1])
    link = Obstacle(Blocker.TASK, awaited and thread.method_name(awaited), holder)
    if pid := _awaited_child(thread, chain[-1].frames):
        child = for_child(thread.process, pid, timed=True)
        if child is not None:
            return child._replace(through=link)
    among_tasks = awaited is not None and awaited.code.file.endswith(_AMONG_TASKS)
    threads = busy_worker(thread, lambda loop: loop.name == "thread pool")
    if among_tasks or awaited is None:
        waiting = [frame for task in chain for frame in task.frames]
        link = replace(link, ended=ended.dead_waker(thread, waiting, wakers_of(link.target)))
    if link.target == "sleep":
        listens = outside is not None and outside.obstacle.for_requests
        return Step(replace(link, timed=True, for_requests=listens))
    if not link.ended and (step := threads or outside):
        return step._replace(through=link)
    others = any(other.runs_own_code for other in thread.others())
    alone = not (request or outside or threads or others or ended.has_busy_children(thread))
    timed = polled is None or polled.obstacle.timed or call.arguments[3] & 0xFFFFFFFF != 0xFFFFFFFF
    return Step(replace(link, timed=timed, nobody_left=among_tasks and alone and not timed))


def _awaited_child(thread: Thread, frames: Sequence[PyFrame]) -> int:
    """The pid of the subprocess that a task's frames await, or 0."""
    inside = (f for f in frames if f.code.file.endswith("/asyncio/subprocess.py"))
    return int(thread.text(thread.self_of(next(inside, None)).get("pid")) or 0)
