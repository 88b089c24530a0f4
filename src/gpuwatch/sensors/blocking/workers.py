"""Waits for the workers of a DataLoader or a pool, be they processes or threads."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gpuwatch.model import frames
from gpuwatch.model.obstacles import Blocker, Ended, Obstacle
from gpuwatch.model.stacks import Frame, is_user_frame
from gpuwatch.sensors.blocking import ended
from gpuwatch.sensors.blocking.subjects import Step, Thread
from gpuwatch.sensors.cpython import source
from gpuwatch.sensors.cpython.instances import attributes, members
from gpuwatch.system.procfs import Syscall

_LOST = Ended("pool worker", "the task that it had taken is lost")
_ATTEMPTS = 4  # once each worker has failed to start so many times, it is not expected to


def wait_for_worker(thread: Thread, call: Syscall) -> Step | None:
    if not (loops := {loop for loop in frames.awaited_loops(thread.frames) if loop.name}):
        return None
    # A DataLoader's wait counts as having no timeout, as its own only makes it check that its
    # workers are alive.
    loading = frames.shows("loads_data", frames.on_top(thread.frames))
    timed = not loading and (call.name != "futex" or bool(call.arguments[3]))
    if _starves_its_pool(thread):
        return Step(Obstacle(Blocker.WORKER, "thread pool", nobody_left=True))
    if any(loop.name == "Pool" for loop in loops) and (broken := _broken_pool(thread)):
        return Step(Obstacle(Blocker.WORKER, "Pool", timed=timed, ended=broken, in_vain=True))
    if step := busy_worker(thread, loops.__contains__):
        return step._replace(obstacle=replace(step.obstacle, timed=timed))
    if _has_lost_its_task(thread):
        return Step(Obstacle(Blocker.WORKER, "Pool", timed=timed, nobody_left=True, ended=_LOST))
    return Step(Obstacle(Blocker.WORKER, "DataLoader")) if loading else None


def busy_worker(thread: Thread, wanted: Callable[[frames.Loop], bool]) -> Step | None:
    """The wait for the worker that holds the thread up, among those in a `wanted` loop.

    Workers that have delivered their results are waiting for more to do, so the worker to name is
    one that still has a task, or is stopped. One that only waits for another worker comes last.
    """
    future = thread.local(thread.frame_in("/futures/_base.py", "result"), "self")

    def claim(step: Step) -> tuple[bool, ...]:
        worker = step.holder
        assert worker is not None
        item = worker.self_of(worker.frame_in("/futures/thread.py", "run"))
        delegates = bool(frames.awaited_loops(worker.frames))
        own = any(map(is_user_frame, worker.frames))
        return item.get("future") == future, worker.process.stat.stopped, not delegates, own

    busy = [
        Step(Obstacle(Blocker.WORKER, duty.loop.name), worker)
        for worker in (*thread.process.children(), *thread.others())
        if (duty := frames.duty_of(worker.frames)) and wanted(duty.loop)
        if not duty.resting or worker.process.stat.stopped
    ]
    return max(busy, key=claim, default=None)


def _starves_its_pool(thread: Thread) -> bool:
    """Whether the thread is a pool's worker, and all its workers wait for tasks still in its queue.

    Such tasks can never start, as no worker will be free to take them.
    """

    def queue_of(worker: Thread) -> int:
        return worker.local(worker.frame_in("/futures/thread.py", "_worker"), "work_queue")

    python = thread.process.interpreter
    if python is None or not (queue := queue_of(thread)):
        return False
    objects = python.objects
    queued = {attributes(objects, item).get("future") for item in members(objects, queue)}

    def waits_for_a_queued_task(worker: Thread) -> bool:
        one = worker.local(worker.frame_in("/futures/_base.py", "result", "exception"), "self")
        many = worker.local(worker.frame_in("/futures/_base.py", "wait", "as_completed"), "fs")
        awaited = members(objects, many) if many else [one]
        call = worker.syscall()
        for_ever = call is not None and call.name == "futex" and not call.arguments[3]
        return for_ever and not queued.isdisjoint(awaited)

    workers = [thread, *(other for other in thread.others() if queue_of(other) == queue)]
    reference = thread.local(thread.frame_in("/futures/thread.py", "_worker"), "executor_reference")
    executor = objects.memory.word(reference + 16)  # a weak reference begins with its object
    most = objects.small_int(attributes(objects, executor).get("_max_workers", 0))
    return len(workers) == most and all(map(waits_for_a_queued_task, workers))


def _broken_pool(thread: Thread) -> Ended | None:
    """The death after which a Pool can deliver no more results, if there has been one.

    It never replaces the thread that collects them. It does replace a worker whose initializer
    raises, and goes on doing so for ever.
    """

    def initializes(stack: Sequence[Frame]) -> bool:
        inside = (f for f in stack if f.function == "worker" and (f.file or "").endswith("pool.py"))
        return any("initializer(" in source.line_at(thread.process.pid, f) for f in inside)

    def collects(stack: Sequence[Frame]) -> bool:
        return any(frame.function == "_handle_results" for frame in stack)

    if not any(collects(other.frames) for other in thread.others()):
        for death in ended.logged(thread, "thread"):
            if collects(death.frames):
                return death.as_ended("thread that collects results")
    failed = [death for death in ended.logged(thread, "process") if initializes(death.frames)]
    workers = [each.frames for each in thread.process.children() if frames.duty_of(each.frames)]
    if len(failed) < _ATTEMPTS * max(2, len(workers)):
        return None
    return failed[0].as_ended("worker's initializer") if all(map(initializes, workers)) else None


def _has_lost_its_task(thread: Thread) -> bool:
    """Whether a Pool's task died with its worker.

    A Pool replaces that worker, but never gives its task to another.
    """
    python, result = thread.process.interpreter, thread.frame_in("/pool.py", "wait", "next")
    if python is None or any(map(_is_handling, thread.others())):
        return False
    workers = attributes(python.objects, thread.self_of(result).get("_pool", 0)).get("_pool")
    duties = (frames.duty_of(child.frames) for child in thread.process.children())
    resting = sum(duty.resting for duty in duties if duty and duty.loop.name == "Pool")
    return workers is not None and 0 < len(members(python.objects, workers)) <= resting


def _is_handling(thread: Thread) -> bool:
    """Whether the thread is one of a Pool's own, and is in the middle of a task or a result.

    Those threads run the caller's iterable and callbacks, which may be slow.
    """
    own = thread.frame_in("/pool.py", "_handle_tasks", "_handle_results")
    return own is not None and thread.py_frames[0].code.name not in ("_handle_tasks", "_recv")
