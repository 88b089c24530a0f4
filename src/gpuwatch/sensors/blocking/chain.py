"""Follows a thread's wait from holder to holder."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator

from msgspec.structs import replace

from gpuwatch.model import frames
from gpuwatch.model.obstacles import WITHIN_PROGRAM, Blocker, Ended, Obstacle
from gpuwatch.sensors.blocking import ended, wakers
from gpuwatch.sensors.blocking.children import wait_for_child
from gpuwatch.sensors.blocking.databases import wait_for_database
from gpuwatch.sensors.blocking.event_loops import wait_in_event_loop
from gpuwatch.sensors.blocking.files import wait_on_file
from gpuwatch.sensors.blocking.futexes import wait_for_gil, wait_on_futex, wants_gil
from gpuwatch.sensors.blocking.locks import wait_on_lock
from gpuwatch.sensors.blocking.polling import setters_awaited, wait_in_polling_loop
from gpuwatch.sensors.blocking.queues import wait_on_queue
from gpuwatch.sensors.blocking.sleeps import wait_in_sleep
from gpuwatch.sensors.blocking.store import wait_for_key
from gpuwatch.sensors.blocking.subjects import Step, Thread
from gpuwatch.sensors.blocking.workers import wait_for_worker
from gpuwatch.system import procfs
from gpuwatch.system.memory import UnreadableError
from gpuwatch.system.procfs import Syscall

_LONGEST, _MOST_THREADS = 8, 64
_OWNERLESS = (Blocker.LOCK, Blocker.SIGNAL, Blocker.SPIN)
_HELD_BY_THREADS = (Blocker.GIL, Blocker.MUTEX, Blocker.THREAD, Blocker.WORKER, *_OWNERLESS)
# A server's main thread often waits in one of these while another thread takes the requests.
_PARKING = (Blocker.SIGNAL, Blocker.SLEEP, Blocker.TASK, Blocker.OTHER)


def _at_a_prompt(thread: Thread, _: Syscall) -> Step | None:
    return Step(Obstacle(Blocker.DEBUGGER)) if frames.shows("debugs", thread.frames) else None


# The ways in which a thread can wait. The first that fits is taken, so the general ones come last.
_WAYS: tuple[Callable[[Thread, Syscall], Step | None], ...] = (
    *(wait_for_gil, _at_a_prompt, wait_for_worker, wait_in_event_loop, wait_for_child),
    *(wait_on_queue, wait_for_key, wait_on_lock, wait_for_database, wait_in_polling_loop),
    *(wait_in_sleep, wait_on_file, wait_on_futex),
)


def follow(
    thread: Thread, ranks: Collection[int], spin_of: Callable[[Thread], Obstacle | None]
) -> Iterator[Obstacle]:
    """The chain of waits that starts at a thread.

    It stops at another of the pids in `ranks`, as that rank's wait is read separately, and at
    another user's process.
    """
    origin, seen, own = thread.process.pid, set[int](), True
    while len(seen) < _LONGEST:
        seen.add(thread.tid)
        spin = spin_of(thread) if own else None
        if (step := Step(spin) if spin else next_step(thread)) is None:
            return
        if step.through is not None:
            yield step.through
        obstacle, holder, held_at, _ = _completed(thread, step, seen)
        if obstacle.kind is Blocker.SOCKET and len(seen) > 1:
            obstacle = replace(obstacle, wakeups=procfs.wakeups(thread.process.pid, thread.tid))
        if holder is None:
            yield obstacle
            return
        process = holder.process
        among_threads = obstacle.kind in _HELD_BY_THREADS or obstacle.presumed
        by_thread = among_threads and process is thread.process
        cycle = holder.tid in seen and (by_thread or process is not thread.process)
        party = holder.party(as_thread=by_thread)
        party = replace(party, frame=held_at) if held_at else party
        yield replace(obstacle, holder=party, closes_cycle=cycle)
        is_other_rank = process.pid in ranks and process.pid != origin
        if holder.tid in seen or not process.target or is_other_rank or party.stopped:
            return
        thread, own = holder, own and obstacle.kind in WITHIN_PROGRAM


def next_step(thread: Thread) -> Step | None:
    """What the thread is blocked on. None if it is running, or its system call can't be read."""
    try:
        call = thread.syscall()
    except OSError:
        return None
    if call is None:
        return None
    for way in _WAYS:
        with contextlib.suppress(OSError, UnreadableError):
            if step := way(thread, call):
                return step
    unknown = "a page fault" if call.number < 0 else f"system call {call.name or call.number}"
    return Step(Obstacle(Blocker.OTHER, unknown, timed=True))


def _completed(thread: Thread, step: Step, seen: Collection[int]) -> Step:
    """The step, with what the process's other threads add to it.

    Where a wait names no holder, those threads show who could end it. They also show whether the
    process is a server that waits for requests.
    """
    link, holder = step.obstacle, step.holder
    known = holder is not None or link.holder_gone or link.ended or link.for_requests
    known = known or link.nobody_left
    if link.kind in _OWNERLESS and not known:
        if link.kind is not Blocker.SPIN:
            link, holder = _with_a_dead_waker(thread, link, wakers.wakers_of(link.target))
        holder = holder if link.ended else _likeliest_holder(thread, link, seen)
        in_threading = link.ended or any(
            f.code.file.endswith("/threading.py") for f in thread.py_frames[:1]
        )
        alone = thread.is_alone and not ended.has_busy_children(thread)
        link = replace(link, presumed=holder is not None, nobody_left=bool(in_threading and alone))
    elif proxy := thread.frame_in("/managers.py", "_callmethod"):
        # A Manager's process only relays. Whoever should put or release is another of its clients.
        method = thread.text(thread.local(proxy, "methodname"))
        link = replace(link, ended=_dead_child(thread, method)) if not link.target else link
    elif link.kind is Blocker.SLEEP and (setters := setters_awaited(thread)):
        link, holder = _with_a_dead_waker(thread, link, setters)
        holder = holder if link.ended else _held_up_by_a_lock(thread, seen)
        link = replace(link, presumed=holder is not None)
    if frames.shows("may_serve", frames.on_top(thread.frames)):
        link = replace(link, for_requests=True)
    own_pipe = link.kind is Blocker.PIPE and holder == thread.process.main
    if link.kind in _PARKING or own_pipe:
        others = [(other, next_step(other)) for other in thread.others()[:_MOST_THREADS]]
        serves = any(
            frames.shows("waits_for_requests", frames.on_top(other.frames))
            or ((duty := frames.duty_of(other.frames)) is not None and duty.loop.name is None)
            or (theirs is not None and theirs.obstacle.stage == "listening")
            for other, theirs in others
        )
        wakes = any(
            not s or s.obstacle.timed or s.obstacle.kind is Blocker.SOCKET for _, s in others
        )
        unheld = own_pipe or (holder is None and not link.nobody_left)
        link = replace(
            link, for_requests=link.for_requests or serves, timed=link.timed or (unheld and wakes)
        )
    return step._replace(obstacle=link, holder=holder)


def _with_a_dead_waker(
    thread: Thread, link: Obstacle, wakes: re.Pattern[str]
) -> tuple[Obstacle, Thread | None]:
    """The link, with whatever has died that should have ended the wait.

    If something has, a living thread that could end it too is also returned.
    """
    with contextlib.suppress(OSError, UnreadableError):
        dead = ended.dead_waker(thread, thread.py_frames, wakes)
        if dead is None and wakers.is_between_processes(thread):
            dead = _dead_child(thread, link.target)
        if dead:
            others = thread.others()[:_MOST_THREADS]
            living = next((t for t in others if wakers.would_wake(thread, t.frames, wakes)), None)
            # A thread may park on an event for good, while the others do the job's work.
            hope = living or link.target == "Event.wait" or ended.has_busy_children(thread)
            return replace(link, ended=dead, in_vain=not hope), living
    return link, None


def _dead_child(thread: Thread, call: str | None) -> Ended | None:
    """The child whose death may explain a wait in the method `call`, such as "Barrier.wait".

    There is none for a process that multiprocessing started, which may wait for its parent instead.
    """
    with contextlib.suppress(OSError, UnreadableError):
        if not thread.process.is_a_worker:
            return ended.child(thread, wakers.wakers_of(call))
    return None


def _held_up_by_a_lock(thread: Thread, seen: Collection[int]) -> Thread | None:
    """Another thread that runs the job's code, and waits for a lock whose holder is known."""
    for other in thread.others()[:_MOST_THREADS]:
        step = next_step(other) if other.runs_own_code and other.tid not in seen else None
        if step and step.holder and step.obstacle.kind in (Blocker.LOCK, Blocker.MUTEX):
            return other
    return None


def _likeliest_holder(thread: Thread, obstacle: Obstacle, seen: Collection[int]) -> Thread | None:
    """A guess at the thread that should end a wait which names no holder.

    Of the threads that run the job's own code, it is the one whose own wait explains the most.
    """
    process = thread.process
    if thread.python and thread.python.holds_gil:
        others = thread.others()[:_MOST_THREADS]
        waiters = [other for other in others if wants_gil(other, other.syscall())]
        return min(waiters, key=lambda other: not other.runs_own_code, default=None)
    if obstacle.kind is Blocker.SPIN:
        return None
    if process.python:
        own = wakers.living(thread) or [other for other in thread.others() if other.runs_own_code]
        candidates = [other for other in own if not frames.waits_for_requests(other.frames)]
    else:
        candidates = [Thread(process, tid) for tid in process.tids.values()]

    def promise(other: Thread) -> tuple[bool, bool, bool]:
        step = next_step(other)
        kind = step.obstacle.kind if step else None
        alike = obstacle.kind is Blocker.LOCK and kind is Blocker.LOCK and bool(process.python)
        return alike, kind not in (*_OWNERLESS, Blocker.OTHER), kind is not Blocker.SLEEP

    fresh = [other for other in candidates if other.tid not in seen][:_MOST_THREADS]
    return max(fresh, key=promise, default=None)
