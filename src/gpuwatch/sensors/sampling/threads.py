"""Samples one thread of a process."""

import contextlib
import os
import re
import weakref

from gpuwatch.model.frames import Phase, phase_shown
from gpuwatch.model.samples import Call, Sample, Stack, Thread
from gpuwatch.model.stacks import Frame, is_stdlib
from gpuwatch.sensors.cpython import source
from gpuwatch.sensors.cpython.interpreter import Interpreter, PyThread
from gpuwatch.sensors.cpython.quick import QuickReader, RawStack
from gpuwatch.system import procfs
from gpuwatch.system.memory import UnreadableError

_REMEMBERED = 4096  # the most distinct stacks that are cached
_CALLS = {
    Call.PEERS: re.compile(r"\.wait\(\)"),
    Call.GPU: re.compile(r"\.(item|cpu|tolist|cuda|to)\(|synchronize\(|block_until_ready\("),
    Call.MATH: re.compile(r"\S @ \S|\b(torch|F|jnp)\.(?!save|load|distributed)[\w.]+\("),
}
_READS = {"read", "readv", "pread", "preadv", "open", "openat", "stat", "fstatat", "statx"}
_READS |= {"recvfrom", "getdents"}


class Stacks:
    """A cache of one process's stacks, so that each is decoded only once."""

    def __init__(self, python: Interpreter) -> None:
        self.pid, self.reader = python.pid, QuickReader(python)
        self._frames: dict[tuple[int, int], Frame] = {}
        self._by_raw: dict[RawStack, Stack] = {}
        self._by_frames: dict[tuple[Frame, ...], Stack] = {}
        self._calls: dict[Frame, Call | None] = {}

    def of(self, raw: RawStack) -> Stack:
        if (stack := self._by_raw.get(raw)) is None:
            if len(self._by_raw) > _REMEMBERED:
                self._frames, self._by_raw, self._by_frames = {}, {}, {}
            fresh = tuple(each for each in raw if each not in self._frames)
            self._frames.update(zip(fresh, self.reader.frames(fresh), strict=True))
            frames = tuple(map(self._frames.__getitem__, raw))
            stack = self._by_frames.get(frames) or Stack(frames, self._call_at(frames[0]))
            self._by_raw[raw] = self._by_frames[frames] = stack
        return stack

    def shows(self, phase: Phase) -> bool:
        return any(phase_shown([frame]) is phase for frame in set(self._frames.values()))

    def _call_at(self, frame: Frame) -> Call | None:
        if frame not in self._calls:
            text = "" if _is_known(frame) else frame.source or source.line_at(self.pid, frame)
            found = (call for call, pattern in _CALLS.items() if pattern.search(text))
            self._calls[frame] = next(found, None)
        return self._calls[frame]


def _is_known(frame: Frame) -> bool:
    """Whether the frame's names say all that its source line could, so no file need be read."""
    return is_stdlib(frame.file or "") or phase_shown([frame]) not in (None, Phase.COMPUTE)


class ThreadSampler:
    def __init__(self, stacks: Stacks, thread: PyThread) -> None:
        self._stacks, self._address = stacks, thread.state
        self.tid = thread.tid or stacks.pid
        self.samples: list[Sample] = []
        self._first_turns = self._turns()
        self._stat = os.open(f"/proc/{stacks.pid}/task/{self.tid}/stat", os.O_RDONLY)
        weakref.finalize(self, os.close, self._stat)

    def take(self) -> None:
        """Adds one sample of the thread's stack and state. Raises OSError if it has ended."""
        stacks, state = self._stacks, self._state()
        for _ in range(2):
            try:
                if raw := stacks.reader.stack(self._address):
                    collecting = state is Thread.RUNS and stacks.reader.is_collecting()
                    self.samples.append(Sample(stacks.of(raw), state, collecting))
                    return
            except UnreadableError:
                continue  # the thread returned from a frame while that frame was being read

    def is_dormant(self) -> bool:
        """Whether the thread has hardly woken since sampling began, and so can't feed the job."""
        turns, first = self._turns(), self._first_turns
        never_seen_to_run = all(sample.thread is not Thread.RUNS for sample in self.samples)
        return turns is not None and first is not None and turns - first < 5 and never_seen_to_run

    def _turns(self) -> int | None:
        """How many times the thread has been scheduled on a core."""
        with contextlib.suppress(OSError, IndexError):
            return int(
                procfs.read(f"/proc/{self._stacks.pid}/task/{self.tid}/schedstat").split()[2]
            )
        return None

    def _state(self) -> Thread:
        pid = self._stacks.pid
        letter = os.pread(self._stat, 128, 0).rpartition(b") ")[2][:1]
        if letter != b"S":
            return Thread.DISK_WAIT if letter == b"D" else Thread.RUNS
        try:
            blocked = procfs.syscall(pid, self.tid)
        except PermissionError:
            blocked = None
        return Thread.READS if blocked and blocked.name in _READS else Thread.SLEEPS
