"""Samples where a job's ranks spend their time, with no pause, on a thread of its own."""

import contextlib
import logging
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Sequence

from gpuwatch.model.collectives import C10D_FILE
from gpuwatch.model.jobs import RankState
from gpuwatch.model.pace import THIRDS, Doing, Place, Profile
from gpuwatch.model.stacks import Frame, is_user_frame, user_frame
from gpuwatch.sensors.cpython import source
from gpuwatch.sensors.target import Target
from gpuwatch.system import procfs
from gpuwatch.system.memory import UnreadableError

log = logging.getLogger(__name__)
_SHORTEST_PAUSE = 0.012  # seconds between rounds
_OWN_FRAMES, _PLACES = 4, 24  # kept of a stack, and of a rank
_WAITS_FOR_PEERS = re.compile(r"\.wait\(\)")
# Calls that make the host wait for all that its GPU was given.
_WAITS_FOR_GPU = re.compile(r"\.(item|cpu|tolist|cuda|to)\(|synchronize\(")
_Sample = tuple[tuple[Frame, ...], Doing]


class _Sampler:
    def __init__(self, target: Target, rank: RankState) -> None:
        self._target, self._pid = target, rank.pid
        newest = rank.last_collective
        self._on_gpu = rank.on_gpu or bool(newest and newest.on_gpu)
        site = {(frame.file, frame.function) for frame in newest.frames} if newest else set()
        self._thread = max(
            target.python_threads(),
            key=lambda thread: (
                sum(
                    is_user_frame(f.frame) and (f.code.file, f.code.name) in site
                    for f in thread.frames
                ),
                thread.tid == rank.pid,
            ),
        )
        self._task = f"/proc/{rank.pid}/task/{self._thread.tid or rank.pid}"
        self._lines: dict[Frame, Doing] = {}
        self._samples: list[_Sample] = []
        self._in_disk_wait = 0
        self._began = time.monotonic(), self._queued(), self._throttled()

    def _queued(self) -> float:
        with contextlib.suppress(OSError, IndexError):
            return int(procfs.read(f"{self._task}/schedstat").split()[1]) / 1e9
        return 0.0

    def _throttled(self) -> float:
        """The quota may be that of any cgroup above it."""
        total, cgroup = 0.0, procfs.cgroup_directory(self._pid, "cpu")
        while cgroup.startswith("/sys/fs/cgroup"):
            with contextlib.suppress(OSError):
                stats = dict(map(bytes.split, procfs.read(f"{cgroup}/cpu.stat").splitlines()))
                total += int(stats.get(b"throttled_usec", 0)) / 1e6
                total += int(stats.get(b"throttled_time", 0)) / 1e9
            cgroup = cgroup.rpartition("/")[0]
        return total

    def take(self) -> None:
        assert self._target.python is not None
        state = procfs.read(f"{self._task}/stat", 128).rpartition(b") ")[2][:1]
        if frames := [each.frame for each in self._target.python.frames(self._thread.state)]:
            own = [
                frame
                for frame in frames
                if is_user_frame(frame) and "/bin/" not in (frame.file or "")[-40:]
            ]
            shown = own[:_OWN_FRAMES] or list(filter(None, [user_frame(frames)]))
            self._samples.append((tuple(shown), self._doing(frames, asleep=state == b"S")))
            self._in_disk_wait += state == b"D"

    def _doing(self, frames: Sequence[Frame], *, asleep: bool) -> Doing:
        innermost = frames[0]
        if (innermost.file or "").endswith(C10D_FILE):
            return Doing.PEER_WAIT
        if innermost.function == "_engine_run_backward":
            # On the CPU this thread computes the gradients, and sleeps only while DDP reduces them.
            return Doing.PEER_WAIT if asleep and not self._on_gpu else Doing.BACKWARD
        if any((frame.file or "").endswith("data/dataloader.py") for frame in frames[:12]):
            return Doing.LOADER
        if innermost not in self._lines:
            text = source.line_at(self._pid, innermost)
            waits = self._on_gpu and _WAITS_FOR_GPU.search(text)
            own = Doing.GPU_WAIT if waits else Doing.CODE
            peers = _WAITS_FOR_PEERS.search(text) and "/threading.py" not in (innermost.file or "")
            self._lines[innermost] = Doing.PEER_WAIT if peers else own
        return self._lines[innermost]

    def profile(self) -> Profile:
        samples, (began, queued, throttled) = self._samples, self._began
        seconds, third = time.monotonic() - began, max(1, len(samples) // THIRDS)
        waits = [doing in (Doing.PEER_WAIT, Doing.GPU_WAIT) for _, doing in samples]
        first, second, last = (
            round(sum(waits[n * third : (n + 1) * third]) / third, 3) for n in range(THIRDS)
        )
        return Profile(
            len(samples),
            tuple(Place(*place, n) for place, n in Counter(samples).most_common(_PLACES)),
            (first, second, last),
            round((self._queued() - queued) / seconds, 3),
            round((self._throttled() - throttled) / seconds, 3),
            round(self._in_disk_wait / max(1, len(samples)), 3),
        )


class Profiler:
    """It takes `rounds` samples of each rank, over at least `seconds`, using `share` of a core."""

    def __init__(
        self, ranks: Sequence[tuple[Target, RankState]], rounds: int, seconds: float, share: float
    ) -> None:
        self.profiles: dict[int, Profile] | None = None  # by pid, once it has ended
        self._stopped = False
        arguments = ranks, rounds, seconds, share
        threading.Thread(target=self._run, args=arguments, name="profiler", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True

    def _run(
        self, ranks: Sequence[tuple[Target, RankState]], rounds: int, seconds: float, share: float
    ) -> None:
        profiles = {}
        try:
            samplers = {r.pid: _Sampler(t, r) for t, r in ranks if t.python_threads()}
            pause, spent = max(_SHORTEST_PAUSE, seconds / rounds), time.thread_time()
            for _ in range(rounds if samplers else 0):
                for sampler in samplers.values():
                    sampler.take()
                before, spent = spent, time.thread_time()
                # Uneven pauses, so that the samples don't keep time with the job's steps.
                time.sleep(
                    max(pause, min(1.0, (spent - before) / share)) * random.uniform(0.5, 1.5)
                )
                if self._stopped:
                    return
            profiles = {pid: sampler.profile() for pid, sampler in samplers.items()}
        except (OSError, UnreadableError, ValueError):
            pass  # a rank has ended
        except Exception:
            log.exception("sampling stacks failed")
        finally:
            self.profiles = profiles
