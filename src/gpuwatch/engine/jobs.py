"""The engine's side of jobs: it finds and samples them, and passes them to the examiner."""

import queue
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from gpuwatch.capture.supervision import Supervision
from gpuwatch.config import WatchConfig
from gpuwatch.engine.diagnosed import Diagnosed
from gpuwatch.model.jobs import Death, JobState
from gpuwatch.model.machine import MachineState
from gpuwatch.model.memory import MemoryPast
from gpuwatch.model.report import Source
from gpuwatch.model.stacks import ProcessStack
from gpuwatch.sensors.jobs.tracker import Followed, JobTracker

if TYPE_CHECKING:
    from gpuwatch.engine.examiner import Examiner


_UNHURRIED = 5.0  # seconds between samples of a bare job that is idle, or whose GPU is at work


class _Root(NamedTuple):
    supervision: Supervision | None
    trial: bool


class JobWatch:
    """Samples and diagnoses this host's jobs for the engine.

    Any thread may call `note` and `stacks`. The other methods need the engine's lock.
    """

    def __init__(
        self,
        host: str,
        config: WatchConfig,
        wake: Callable[[], None],
        *,
        only_followed: bool,
        brisk: bool,
    ) -> None:
        self._config, self._wake, self._brisk = config, wake, brisk
        self._tracker = JobTracker(host, wake, only_followed=only_followed)
        self.target = self._tracker.target
        self._deaths: queue.SimpleQueue[Death] = queue.SimpleQueue()
        self._roots: dict[int, _Root] = {}
        self._attacher: Supervision | None = None
        self._attached: set[int] = set()
        self._examiner: Examiner | None = None
        self._jobs: Sequence[JobState] = ()
        self._only_followed = only_followed
        self.expects_jobs = False
        self.sampled_at = 0.0
        if not brisk:
            # Import the examiner now, as an upgrade may replace its files while a daemon runs.
            self._examining()

    def configure(self, config: WatchConfig, *, attach: bool) -> None:
        self._config = config
        if self._examiner:
            self._examiner.configure(config)
        self._tracker.attached, self._tracker.read_stderr = attach, config.read_stderr
        if self._attacher is not None and not attach:
            self._attacher.close()
            self._attacher, self._attached = None, set()

    @property
    def sources(self) -> list[Source]:
        undiagnosed = self._examiner.undiagnosed.values() if self._examiner else ()
        return [*self._tracker.sources(), *undiagnosed]

    @property
    def seconds(self) -> dict[str, float]:
        return self._tracker.seconds

    def follow(
        self, pid: int, followed: Followed, tracer: Supervision | None, *, trial: bool
    ) -> None:
        self._roots[pid] = _Root(tracer, trial)
        self._tracker.follow(pid, followed._replace(traced=lambda: bool(tracer and tracer.tracing)))

    def unfollow(self, pid: int) -> None:
        self._tracker.unfollow(pid)
        self._jobs = [job for job in self._jobs if job.root != pid]
        del self._roots[pid]

    def note(self, death: Death) -> None:
        self._deaths.put(death)
        if death.code and (death.code < 0 or death.collectives):
            self._wake()

    def sample(self, *, thawed: bool) -> Sequence[JobState]:
        for _ in range(self._deaths.qsize()):
            self._tracker.note(self._deaths.get())
        began = time.monotonic()
        self._jobs, self.sampled_at = self._tracker.sample(), time.monotonic()
        if self._jobs or self._examiner:
            examiner = self._examining()
            self._jobs, self.sampled_at = examiner.look_into(self._jobs, began, thawed=thawed)
        if self._tracker.attached:
            self._attach()
        return self._jobs

    def diagnose(self, machine: MachineState, past: Callable[[], MemoryPast]) -> list[Diagnosed]:
        """Diagnoses the jobs of the last sample."""
        jobs = [replace(job, memory_past=past()) if job.all_deaths else job for job in self._jobs]
        found = self._examiner.diagnose(jobs, machine) if self._examiner else []
        self._follow_gpus(machine, [each for each in found if not each.findings])
        return found

    def _examining(self) -> "Examiner":
        """The examiner.

        It is imported late, so that `--once` is quick on a machine with no jobs.
        """
        if self._examiner is None:
            from gpuwatch.engine.examiner import Examiner

            self._examiner = Examiner(
                self._tracker,
                self._config,
                self._wake,
                tracer=self._tracer,
                is_trial=self._is_trial,
                brisk=self._brisk,
            )
        return self._examiner

    def _follow_gpus(self, machine: MachineState, healthy: Sequence[Diagnosed]) -> None:
        """Tells the tracker which processes are on GPUs, and which jobs can be sampled less often.

        If a process is new on a GPU, the next tick begins at once, to look at it.
        """
        visible = {use.pid for use in machine.processes}
        on_gpus = {p.pid for gpu in machine.gpus for p in gpu.computing} & visible
        self.expects_jobs = not self._only_followed and not on_gpus <= self._tracker.on_gpus
        self._tracker.on_gpus = on_gpus
        if self.expects_jobs:
            self._wake()
        self._tracker.unhurried = {each.job.id for each in healthy if each.unhurried}
        self._tracker.unhurried_pause = min(_UNHURRIED, self._config.stall_after / 2)

    def _is_trial(self, job: JobState) -> bool:
        return job.root is not None and self._roots[job.root].trial

    def _tracer(self, job: JobState) -> Supervision | None:
        root = self._roots.get(job.root or 0)
        return (root and root.supervision) or self._attacher

    def _attach(self) -> None:
        pids = {rank.pid for job in self._jobs if job.root is None for rank in job.live}
        for pid in pids - self._attached:
            if self._attacher is None or self._attacher.finished.is_set():
                self._attacher = Supervision(self.note, start_new_session=True)
            self._attacher.attach(pid)
        self._attached = pids

    def stacks(self, job: JobState) -> tuple[ProcessStack, ...]:
        return self._examining().stacks(job)

    def close(self) -> None:
        if self._examiner:
            self._examiner.close()
        self._tracker.close()
        if self._attacher is not None:
            self._attacher.close()
