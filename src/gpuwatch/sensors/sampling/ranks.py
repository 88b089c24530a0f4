"""Samples one rank: its lead thread and, if asked, the workers and threads that feed it."""

import contextlib
import os
import re
import time

from gpuwatch.model import frames as meanings
from gpuwatch.model.jobs import RankState
from gpuwatch.model.samples import Cores, Counted, Recording, Sample
from gpuwatch.model.stacks import is_user_frame
from gpuwatch.sensors.cpython.interpreter import PyThread
from gpuwatch.sensors.sampling.cores import CoreMeter
from gpuwatch.sensors.sampling.threads import Stacks, ThreadSampler
from gpuwatch.sensors.target import GPU_DRIVERS, Target
from gpuwatch.system import procfs
from gpuwatch.system.memory import UnreadableError

_HELPERS = 4  # the most workers and other threads that are sampled, taking turns
_KEPT_HELPERS, _KEPT_COUNTS = 64, 256
# Once in so many rounds, a helper is sampled, steps are counted, and new helpers are looked for.
_HELP_EVERY, _COUNT_EVERY, _LOOK_EVERY = 3, 25, 50
_NO_WORKER = re.compile(rb"resource_tracker|compile_worker|wandb|tensorboard")
_COMPILES = "torch._dynamo.convert_frame", "FRAME_COMPILE_COUNTER"


class RankSampler:
    """Samples one rank. Raises OSError or UnreadableError once its process has ended."""

    def __init__(self, target: Target, rank: RankState, *, helpers: bool) -> None:
        if target.python is None or not (threads := target.python_threads()):
            raise UnreadableError("it runs no Python")
        self._target, self._python, self._rank = target, target.python, rank
        self._stacks, self._with_helpers = Stacks(target.python), helpers
        self._thread = _lead_of(threads, rank)
        self._lead = ThreadSampler(self._stacks, self._thread)
        self._meter, self._cores = CoreMeter(rank.pid, self._lead.tid), Cores()
        self._began = self._sampled_at = time.monotonic()
        self._helpers: dict[str, ThreadSampler] = {}
        self._live: list[str] = []
        self._ignored: set[int] = set()  # children that load no data
        self._dormant: set[str] = set()
        self._counted: list[Counted] = []
        self._rounds = self._workers = self._recompiles = 0

    def take(self) -> None:
        self._lead.take()
        self._sampled_at, rounds = time.monotonic(), self._rounds
        self._rounds += 1
        if not self._with_helpers:
            return
        if rounds % _LOOK_EVERY == 0:
            self._find_helpers()
        if rounds % _COUNT_EVERY == 0:
            counts = self._target.step_counts(self._python.frames(self._thread.state))
            self._counted = [*self._counted[-_KEPT_COUNTS:], Counted(time.monotonic(), counts)]
        if self._live and rounds % _HELP_EVERY == 0:
            name = self._live[rounds // _HELP_EVERY % len(self._live)]
            try:
                self._helpers[name].take()
            except OSError:
                self._live.remove(name)

    def measure(self) -> None:
        """Updates the readings that change slowly, or cost too much to take in every round."""
        self._cores = self._meter.since_the_start()
        if self._with_helpers:
            threads = (name for name in self._helpers if name.startswith("thread"))
            self._dormant = {name for name in threads if self._helpers[name].is_dormant()}
            self._live = [name for name in self._live if name not in self._dormant]
        if self._with_helpers and self._stacks.shows(meanings.Phase.COMPILE):
            with contextlib.suppress(UnreadableError):
                objects = self._python.objects
                counter = self._python.module_global(*_COMPILES)
                counts = objects.last_values(counter, 512) if counter else ()
                self._recompiles = (
                    max((objects.small_int(each) or 1 for each in counts), default=1) - 1
                )

    def thin(self, kept: int, *, evenly: bool) -> None:
        """Drops every other sample if `evenly`, or else all but the latest `kept`."""
        for sampler in (self._lead, *self._helpers.values()):
            sampler.samples = sampler.samples[::2] if evenly else sampler.samples[-kept:]

    def recording(self) -> Recording:
        rank, newest = self._rank, self._rank.last_collective
        on_gpu = (
            rank.on_gpu or bool(newest and newest.on_gpu) or self._target.has_library(*GPU_DRIVERS)
        )
        helpers: dict[str, list[Sample]] = {
            name: each.samples[:]
            for name, each in self._helpers.copy().items()
            if each.samples and name not in self._dormant
        }
        return Recording(
            *(rank.pid, rank.rank, on_gpu, self._sampled_at - self._began, self._lead.samples[:]),
            *(self._cores, helpers, self._workers, self._recompiles, self._counted),
        )

    def _find_helpers(self) -> None:
        threads = procfs.tids(self._rank.pid)
        workers = [pid for pid in self._children() if self._enrol(pid)]
        self._workers = max(self._workers, len(workers))
        names = [f"worker {pid}" for pid in workers if f"worker {pid}" in self._helpers]
        if len(threads) > 1 and self._rounds % (4 * _LOOK_EVERY) == 1:
            for thread in self._target.python_threads():
                own = any(is_user_frame(each.frame) for each in thread.frames)
                if (
                    own
                    and thread.state != self._thread.state
                    and len(self._helpers) < _KEPT_HELPERS
                ):
                    self._enrol_thread(thread)
        names += (f"thread {tid}" for tid in threads if f"thread {tid}" in self._helpers)
        self._live = [name for name in names if name not in self._dormant][:_HELPERS]
        for name in [name for name in self._helpers if name not in names][: -_KEPT_HELPERS // 2]:
            del self._helpers[name]

    def _enrol_thread(self, thread: PyThread) -> None:
        if (name := f"thread {thread.tid}") not in self._helpers:
            with contextlib.suppress(OSError):
                self._helpers[name] = ThreadSampler(self._stacks, thread)

    def _children(self) -> list[int]:
        """The child processes of the lead thread, which is what starts a data loader's workers."""
        try:
            listed = procfs.read(f"/proc/{self._rank.pid}/task/{self._lead.tid}/children").split()
        except FileNotFoundError:  # some kernels are built without that file
            return list(self._rank.children)
        return list(map(int, listed))

    def _enrol(self, pid: int) -> bool:
        """Whether a child process is a worker. Starts to sample it if there is room.

        Only the first few workers are opened. Any further child is assumed to be a worker, unless
        its command line rules that out.
        """
        if f"worker {pid}" in self._helpers or pid in self._ignored:
            return pid not in self._ignored
        try:
            if _NO_WORKER.search(procfs.read(f"/proc/{pid}/cmdline")):
                self._ignored.add(pid)
                return False
            alive = (name for name in self._helpers if os.path.exists(f"/proc/{name.split()[1]}"))
            if sum(1 for _ in alive) >= _HELPERS:
                return True
            target = Target(pid, torch=False)
            threads = [thread for thread in target.python_threads() if thread.tid == pid]
            if target.python is None:
                self._ignored.add(pid)
            elif threads:
                self._helpers[f"worker {pid}"] = ThreadSampler(Stacks(target.python), threads[0])
        except (OSError, UnreadableError):
            return False
        return pid not in self._ignored


def _lead_of(threads: list[PyThread], rank: RankState) -> PyThread:
    """The rank's lead thread, which is the thread that makes its collectives.

    Failing that it is the main thread, unless the main thread only waits to join other threads.
    """
    newest = rank.last_collective
    site = {(frame.file, frame.function) for frame in newest.frames} if newest else set()

    def likelihood(thread: PyThread) -> tuple[int, bool, bool, int]:
        frames = [each.frame for each in thread.frames]
        own = [each for each in thread.frames if is_user_frame(each.frame)]
        # A running thread's frames may have been read only in part, so the main thread counts as
        # working even if it shows none of the user's frames.
        works = (bool(own) or thread.tid == rank.pid) and not meanings.shows(
            "joins_threads", meanings.on_top(frames)
        )
        calls = sum((each.code.file, each.code.name) in site for each in own)
        return calls, works, thread.tid == rank.pid, len(own)

    return max(threads, key=likelihood)
