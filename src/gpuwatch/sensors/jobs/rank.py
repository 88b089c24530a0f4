"""Samples one rank: always its collectives, and its stack and counters once it goes quiet."""

import math
import time
from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatch.model.frames import duty_of
from gpuwatch.model.jobs import KEPT_SAMPLES, Activity, Call, RankState
from gpuwatch.model.samples import Counted
from gpuwatch.model.stacks import Frame, ThreadStack
from gpuwatch.sensors.collectives.registry import SOURCES
from gpuwatch.sensors.collectives.source import QUIET, Sample
from gpuwatch.sensors.cpython import tasks
from gpuwatch.sensors.cpython.interpreter import PyThread
from gpuwatch.sensors.cpython.places import Places, Unchanged, own_frames
from gpuwatch.sensors.jobs.activity import Meter, awaits_input, is_stopped_alone
from gpuwatch.sensors.memory.floors import Floor
from gpuwatch.sensors.target import GPU_DRIVERS, Target, as_stack
from gpuwatch.system import procfs

_STOPPED = 2  # the value of `place` for a stopped process
_MAPS_AGE = 2.0  # seconds between looks for a driver that is not loaded yet
# A rank with more than _CROWD threads is read less often, to use only the share _AFFORDED of a
# core, but at least every _LONGEST_PAUSE seconds.
_CROWD, _AFFORDED, _LONGEST_PAUSE = 64, 0.03, 1.9
# The samples and seconds for which a thread must keep the GIL to count as holding it. Any thread
# has it for a moment now and then.
_GIL_HELD = 3, 0.4


class RankSensor:
    def __init__(self, target: Target, stat: procfs.Stat, host: str) -> None:
        self.target = target
        self.stat, self.quiet = stat, QUIET
        self.state = RankState(None, target.pid, host, shm_bytes=procfs.shm_bytes(target.pid))
        self.sources = {kind: kind(target) for kind in SOURCES}
        self._mapped_at = self._due = -math.inf
        self._meter, self._floor = Meter(target.pid), Floor(target.allocator)
        self._activity: deque[Activity] = deque()
        self._lead_stack, self._gil_holder = Unchanged(), Unchanged()
        self._places, self._whole_places = Places(), Places()

    def sample(self, budget: int, children: Sequence[int], *, stacks: bool) -> None:
        """Update `state`. If the process has ended, its last reading stays."""
        target, began = self.target, time.thread_time()
        if time.monotonic() < self._due and not stacks:
            return
        try:
            state = self._read(budget, children, stacks=stacks)
            if len(state.threads) > _CROWD:
                self._due = time.monotonic() + min(
                    _LONGEST_PAUSE, (time.thread_time() - began) / _AFFORDED
                )
            # Keep the reading only if the memory can still be read. If the process exited
            # meanwhile, part of the reading is of memory that was already gone.
            if target.memory.read_some(target.maps[0].start, 1):
                self.state = state
        except (OSError, IndexError):
            pass

    def _read(self, budget: int, children: Sequence[int], *, stacks: bool) -> RankState:
        before = self.state
        blank = RankState(
            None,
            before.pid,
            before.host,
            children=tuple(children),
            on_gpu=before.on_gpu,
            shm_bytes=before.shm_bytes,
            has_served=before.has_served,
            executable=self.stat.name,
            memory=self._floor.read(self.target.libraries) or before.memory,
        )
        sample = Sample(before, blank, time.monotonic(), budget, stacks, self.quiet)
        for source in self.sources.values():
            source.read(sample)
        newest = sample.state.last_collective
        while newest and self._activity and self._activity[0].at < newest.at:
            self._activity.popleft()
        return sample.state if sample.moving else self._look_closer(sample.state, sample.threads)

    def _look_closer(self, state: RankState, threads: list[PyThread]) -> RankState:
        lead, newest = next(iter(threads), None), state.last_collective
        usage = self._meter.read(lead.tid if lead and lead.tid else state.pid, state.children)
        last = self._activity[-1] if self._activity else None
        has_run = last is None or last.wakeups != usage.wakeups or usage.state == "running"
        # A program with no Python, such as a shell, shows that it moves only by its children.
        same_children = self.target.python is None and state.children == self.state.children
        if usage.state == "stopped":
            place = _STOPPED  # so that the samples show when the process stopped
        elif last and last.place != _STOPPED and (same_children or not has_run):
            place = last.place  # any change is another thread's, or a child that was found late
        else:
            # A loop may leave its variables unchanged and only allocate and free GPU tensors, so
            # the allocator's counts are part of the place.
            tensors = [(each.allocated_bytes, each.freed_bytes) for each in state.memory]
            place = self._place(lead, state.call, state.children)
            place = hash((place, *tensors)) if tensors else place
        now = time.monotonic()
        self._make_room()
        self._activity.append(
            Activity(
                now,
                usage.cpu,
                usage.io,
                usage.transport_cpu,
                usage.wakeups,
                usage.state == "running",
                place,
            )
        )
        on_gpu = state.on_gpu or self._has_loaded_driver(now)
        if on_gpu:
            frames = lead.frames if lead else []
            whole = self._whole_places.of(self.target.python, frames)
            self._lead_stack.see((newest and newest.at, len(frames), whole), now)
        stacks = self._stacks(threads, now, has_run=has_run)
        return replace(
            state,
            state=usage.state,
            threads=stacks,
            has_served=state.has_served or bool(stacks and duty_of(stacks[0].frames)),
            activity=tuple(self._activity),
            awaits_input=any(map(awaits_input, (state.pid, *state.children[:16]))),
            stopped_alone=usage.state == "stopped" and is_stopped_alone(state.pid),
            counted=self._count(lead, now, has_run=has_run) if newest is None else None,
            on_gpu=on_gpu,
            frozen_since=self._lead_stack.since if on_gpu and lead else None,
        )

    def _count(self, lead: PyThread | None, now: float, *, has_run: bool) -> Counted | None:
        """Reads the job's own step counters, which alone show steps if it makes no collectives."""
        if (last := self.state.counted) is not None and not has_run:
            return Counted(now, last.values)
        return Counted(now, self.target.step_counts(lead.frames)) if lead else None

    def _make_room(self) -> None:
        """Drops an old sample if the history is full.

        The first sample at the present place is kept, as it alone shows how long the wait has
        lasted.
        """
        samples = self._activity
        if len(samples) >= KEPT_SAMPLES:
            del samples[1 if samples[0].place == samples[1].place == samples[2].place else 0]

    def _has_loaded_driver(self, now: float) -> bool:
        """Whether the process has loaded a GPU driver.

        torch loads the driver on first use, which can be long after the rank was found.
        """
        target = self.target
        if now - self._mapped_at > _MAPS_AGE and target.has_library(
            "libtorch_cuda", "libtorch_hip"
        ):
            self._mapped_at = now
            target.refresh_if_grown(procfs.stat(target.pid).virtual_size)
        return target.has_library(*GPU_DRIVERS)

    def _stacks(
        self, threads: list[PyThread], now: float, *, has_run: bool
    ) -> tuple[ThreadStack, ...]:
        # Threads with the same stack, as in a pool, share one copy of the frames to save memory.
        alike: dict[object, tuple[Frame, ...]] = {}
        stacks = tuple(
            replace(s, frames=alike.setdefault(s.frames, s.frames)) for s in map(as_stack, threads)
        )
        holder = self._gil_holder
        holder.see(next((stack for stack in stacks if stack.holds_gil), None), now)
        # If the lead thread has not woken since the last sample, it had the GIL all that time.
        slept_with_it = not has_run and bool(stacks) and stacks[0].holds_gil
        if slept_with_it or (holder.samples >= _GIL_HELD[0] and now - holder.since >= _GIL_HELD[1]):
            return stacks
        return tuple(replace(stack, holds_gil=False) for stack in stacks)

    def _place(self, lead: PyThread | None, call: Call | None, children: tuple[int, ...]) -> int:
        if lead is None or self.target.python is None:
            return hash(children)  # a shell script moves by starting other programs
        if call and not call.certain:
            return 1  # an event loop's frames change all the time and mean nothing
        python = self.target.python
        chain = tasks.of_main_task(python, lead)
        frames = [*tasks.frames_of(chain), *lead.frames]
        # A task that awaits many others moves on whenever one of them finishes.
        outstanding = tuple(task.outstanding for task in chain)
        # Successive requests can wait at the same line, with variables at the same addresses, so
        # the thread and the request's name are part of the place.
        place = self._places.of(python, own_frames(frames))
        return hash((place, outstanding, lead.tid, lead.request))
