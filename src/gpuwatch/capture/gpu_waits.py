"""Finds the ranks whose lead thread is waiting inside the GPU's driver.

Such a thread spins, and so looks busy. The kernel does not show where a running thread is, and
gpuwatch does not pause a job that may be healthy. So each word in the thread's stack that points
into the driver is tried as the start of a backtrace. Earlier calls have left such words too, but
only a call in progress unwinds through all of the callers.
"""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuwatch.capture import images, ptrace, stacks
from gpuwatch.model.jobs import JobState, RankState
from gpuwatch.model.stacks import Frame
from gpuwatch.sensors.cpython.handlers import Requests
from gpuwatch.sensors.cpython.interpreter import PyThread
from gpuwatch.sensors.target import Target
from gpuwatch.system import procfs

_FROZEN_FOR = 0.9  # seconds at one line before a rank's native stack is looked at
_STACK = 1 << 19
_GUESSES = 64
_REMEMBERED = 4096
_DRIVER = re.compile(r"lib(cuda|cudart|amdhip64|hsa-runtime64)[.-]")
_LIBC = re.compile(r"lib(c|pthread|stdc\+\+)[.-]|\[vdso")
_NEVER_CALLS_DRIVER = re.compile(r"libtorch_cpu|(lib)?python|libc[.-]")

# A pid and its Python frames. A line makes the same kind of call each time, so a rank's native
# stack is examined only once for each Python stack at which the rank stands still.
_Key = tuple[int, tuple[Frame, ...]]


class _Look(NamedTuple):
    image: images.Image
    thread: PyThread
    guessed: bool


class GpuWaits:
    def __init__(self, done: Callable[[], None]) -> None:
        self._done = done
        self._known: dict[_Key, bool | None] = {}

    def annotate(self, jobs: Sequence[JobState], began: float) -> list[JobState]:
        """Returns the jobs with `awaits_gpu` set on each rank that has stayed at one line.

        The first time that a rank is seen at a line, the value is None until a later tick. `began`
        is when the sampling of these jobs began. A rank with no sample since then is left
        unchanged.
        """
        pids = {rank.pid for job in jobs for rank in job.ranks}
        for key in list(self._known):
            if key[0] not in pids or len(self._known) > _REMEMBERED:
                self._known.pop(key, None)
        held = [rank for job in jobs for rank in job.ranks if _is_held(rank, began)]
        if fresh := [rank for rank in held if _key(rank) not in self._known]:
            self._known |= dict.fromkeys(map(_key, fresh))
            threading.Thread(target=self._check, args=(fresh,), name="gpu", daemon=True).start()

        def annotated(rank: RankState) -> RankState:
            held = _is_held(rank, began)
            return replace(rank, awaits_gpu=self._known.get(_key(rank))) if held else rank

        return [
            replace(job, ranks=tuple(map(annotated, job.ranks))) if held else job for job in jobs
        ]

    def _check(self, ranks: Sequence[RankState]) -> None:
        looks: dict[_Key, _Look] = {}
        answers = dict.fromkeys(map(_key, ranks), False)
        try:
            for rank in ranks:
                try:
                    if look := _look_at(rank):
                        looks[_key(rank)] = look
                except _MovedError:
                    del answers[_key(rank)]
                    self._known.pop(_key(rank), None)
            unwound = stacks.unwind([look.image for look in looks.values()]) if looks else []
            for (key, look), found in zip(looks.items(), unwound, strict=True):
                chains = ([frame for _, frame in chain] for chain in found.threads.values())
                answers[key] = any(_is_in_driver(chain, look) for chain in chains)
        finally:
            self._known |= answers
            if any(answers.values()):
                self._done()


class _MovedError(Exception):
    """The thread's Python frames changed while its native stack was being copied."""


def _key(rank: RankState) -> _Key:
    return rank.pid, rank.frames


def _is_held(rank: RankState, began: float) -> bool:
    if rank.frozen_since is None or rank.call is not None or not rank.activity:
        return False
    return rank.activity[-1].at >= max(began, rank.frozen_since + _FROZEN_FOR)


def _look_at(rank: RankState) -> _Look | None:
    """Copies the lead thread's stack for unwinding. None if nothing in it points to the driver."""
    with contextlib.suppress(OSError):
        target = Target(rank.pid, torch=False)
        tid, thread = rank.threads[0].tid or rank.pid, _unmoved_lead(target, rank)
        code = [m for m in target.maps if m.executable and _is_in(_DRIVER, m.path)]
        if resting := images.resting_registers(rank.pid, tid):
            copy = images.copy_thread(target.memory, tid, resting, deep=False)
            starts = [copy] if any(any(_slots(data, code)) for _, data in copy.memory) else []
        else:
            starts = list(_guesses(target, thread, code))
        _unmoved_lead(target, rank)
        if starts:
            return _Look(images.assemble(target, {}, starts, []), thread, guessed=not resting)
    return None


def _unmoved_lead(target: Target, rank: RankState) -> PyThread:
    """The lead thread as it is now. Raises if its frames are no longer those that were sampled."""
    for thread in Requests().added_to(target.python_threads(), target.python):
        if thread.tid == rank.threads[0].tid and rank.frames == tuple(
            f.frame for f in thread.frames
        ):
            return thread
    raise _MovedError


def _slots(stack: bytes, code: Sequence[procfs.Mapping]) -> Iterator[int]:
    """The offsets of the words that point into `code`, outermost first."""
    words = memoryview(stack[: len(stack) & ~7]).cast("Q")
    for index in range(len(words) - 1, 0, -1):
        if (word := words[index]) and any(m.start <= word < m.end for m in code):
            yield 8 * index


def _guesses(
    target: Target, thread: PyThread, code: Sequence[procfs.Mapping]
) -> Iterator[images.ThreadImage]:
    """Yields a guessed thread image for each word in the stack that points into `code`.

    Each image has the registers that the thread would have if that word were a return address.
    """
    if (machine := ptrace.MACHINE) is None:
        return
    main = thread.tid == target.pid
    top = (procfs.stat(target.pid).stack_start if main else thread.pthread) + 0xFFF & ~0xFFF
    # The lower end of a stack may not be mapped yet, so ever smaller reads are tried.
    sizes = (_STACK >> halvings for halvings in range(6))
    stack = next(filter(None, (target.memory.read_some(top - size, size) for size in sizes)), b"")
    bottom = top - len(stack)
    for number, at in zip(range(_GUESSES), _slots(stack, code), strict=False):
        frame_pointer, address = memoryview(stack[at - 8 : at + 8]).cast("Q")
        registers = {machine.sp: bottom + at + 8, machine.fp: frame_pointer}
        yield images.ThreadImage(number + 1, address - 1, registers, [(bottom + at, stack[at:])])


def _is_in(libraries: re.Pattern[str], path: str | None) -> bool:
    return libraries.match(os.path.basename(path or "")) is not None


def _is_in_driver(chain: Sequence[Frame], look: _Look) -> bool:
    if not look.guessed:
        caller = next((frame for frame in chain if not _is_in(_LIBC, frame.library)), None)
        return caller is not None and _is_in(_DRIVER, caller.library)
    callers = [frame for frame in chain if not _is_in(_DRIVER, frame.library)]
    names = [frame.function or "" for frame in callers]
    evaluations = sum(name.startswith(stacks.EVAL) for name in names)
    return (
        0 < evaluations <= sum(frame.entry for frame in look.thread.frames)
        and all(frame.library for frame in callers)
        and any(_is_in(_LIBC, frame.library) for frame in callers[-2:])
        # A stale return address on the stack can happen to unwind into the current frames, so
        # callers that never use the driver are rejected.
        and not _is_in(_NEVER_CALLS_DRIVER, callers[0].library)
        and not any("wrapper_CPU" in name for name in names)
    )
