"""The one loop behind every command: sample, diagnose, record, report."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpuwatch.capture.supervision import Supervision
from gpuwatch.config import Config
from gpuwatch.engine.diagnosed import REPORT_IT, Diagnosed
from gpuwatch.engine.jobs import JobWatch
from gpuwatch.engine.machine import MachineWatch
from gpuwatch.engine.trials import SETTLE_DEADLINE, SETTLE_PAUSE, Trials
from gpuwatch.engine.view import View
from gpuwatch.incidents.tracker import IncidentTracker
from gpuwatch.model.history import History
from gpuwatch.model.incidents import Ending, Finding, Incident
from gpuwatch.model.kinds import Kind
from gpuwatch.model.report import Job, Report, Source, status_of, wall_time, worst_first
from gpuwatch.sensors.gpus.nvidia import NvidiaSensor
from gpuwatch.sensors.jobs.tracker import Followed
from gpuwatch.system.kubernetes import host_name

log = logging.getLogger(__name__)
_SHORTEST_PAUSE = 0.02  # seconds between ticks, however often the engine is woken
# A tick that is this many seconds late means that gpuwatch itself was suspended.
_FROZEN_AFTER = 2.0


class Engine:
    """Samples, diagnoses and records on each tick, and publishes the result as `view`.

    One thread calls `run`. Any thread may call the other methods.

    With `only_followed`, the engine sees only the processes passed to `follow` and their
    descendants. With `history`, it carries on from the incidents in the store. `brisk` means that
    somebody is waiting for the answer, so the engine spends more CPU to get it sooner.
    """

    def __init__(
        self,
        config: Config,
        state: Path | None,
        *,
        only_followed: bool = False,
        history: bool = False,
        brisk: bool = False,
        announce: Callable[[Incident], None] = lambda _: None,
        nvidia: NvidiaSensor | None = None,
    ) -> None:
        self.config, self._host = config, host_name()
        self._only_followed, self._resumes = only_followed, history
        self._lock = threading.Condition()
        # Not an Event, whose lock would deadlock a signal handler that wakes the engine.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.history = History()
        self._machine = MachineWatch(self._host, config, nvidia, backlog=not only_followed)
        self._jobs = JobWatch(
            self._host, config.watch, self.wake, only_followed=only_followed, brisk=brisk
        )
        self._incidents = IncidentTracker(
            state, config, announce, history=history, before=self.history.before
        )
        self.why_unstored = self._incidents.why_unstored
        self._diagnosed: Sequence[Diagnosed] = ()
        self._charted_at = -math.inf
        self._ticked_at: float | None = None
        self._due = math.inf  # when the next tick should begin, on a clock that counts suspends
        self.note, self.stacks, self.target = self._jobs.note, self._jobs.stacks, self._jobs.target
        self.trials = Trials(self._jobs, self._machine, self._incidents, self._lock, self.wake)
        self.view = View(self._report(()), config.watch.stall_after)
        self.configure(config)

    def run(
        self, until: Callable[[View], object], *, pause: float = math.inf, patient: bool = True
    ) -> View:
        """Ticks until `until` returns true for a tick's view, and returns that view.

        Ticks are at most `pause` seconds apart. If `patient`, the first tick waits for the GPU
        driver.
        """
        while True:
            try:
                self._tick(patient=patient)
            except Exception as error:
                log.exception("a tick failed")
                self.view = _failed(self.view, error)
            if until(self.view):
                return self.view
            patient = False
            self._wait(pause)

    def settle(self, *, patient: bool = False) -> View:
        """Runs until every related death has been seen and its stacks have been taken."""
        deadline = time.monotonic() + SETTLE_DEADLINE
        return self.run(
            lambda view: view.settled or time.monotonic() > deadline,
            pause=SETTLE_PAUSE,
            patient=patient,
        )

    def wake(self) -> None:
        """Makes the next tick begin at once."""
        self._wakeups.put(None)

    def follow(self, pid: int, followed: Followed, supervision: Supervision | None = None) -> None:
        """Watches a process and all its descendants, whether or not they are ranks."""
        with self._lock:
            self._jobs.follow(pid, followed, supervision, trial=False)

    def configure(self, config: Config) -> None:
        """Applies new settings, keeping open incidents and what is known of jobs and GPUs."""
        with self._lock:
            self.config, watch = config, config.watch
            self._jobs.configure(watch, attach=watch.attach and watch.trace and self._resumes)
            self._machine.configure(config)
            self._incidents.configure(config)

    def with_current_incidents(
        self, also: Iterable[str], tell: Callable[[list[Incident]], None]
    ) -> bool:
        """Calls `tell` with the open incidents and those whose ids are in `also`.

        No incident can change during the call. Returns False, and does not call `tell`, if the
        incidents from before the engine started have not been read from the store yet.
        """
        with self._lock:
            if self._incidents.has_resumed:
                tell(self._incidents.current(also))
            return self._incidents.has_resumed

    def close(self, ending: Ending | None = None) -> None:
        with self._lock:
            self._machine.sensor.close()
            self._incidents.close(resolve=self._only_followed, ending=ending, sees=self._sees)
            self._jobs.close()

    def _wait(self, longest: float) -> None:
        watch = self.config.watch
        # A stall is judged from several samples, however short `stall_after` is.
        interval = min(watch.interval, watch.stall_after / 4, longest)
        since = time.monotonic() - (self._ticked_at or 0.0)
        self._due = time.clock_gettime(time.CLOCK_BOOTTIME) + interval
        time.sleep(max(0.0, _SHORTEST_PAUSE - since))
        with contextlib.suppress(queue.Empty):
            self._wakeups.get(timeout=max(0.0, interval - since))

    def _tick(self, *, patient: bool) -> None:
        began, stall_after = time.monotonic(), self.config.watch.stall_after
        self._ticked_at = began
        thawed = time.clock_gettime(time.CLOCK_BOOTTIME) > self._due + _FROZEN_AFTER
        self._due = math.inf
        for _ in range(self._wakeups.qsize()):
            self._wakeups.get()
        sensor, incidents = self._machine.sensor, self._incidents
        sensor.ask()
        with self._lock:
            jobs = self._jobs.sample(thawed=thawed)
            if not incidents.has_resumed and not self._only_followed:
                self._machine.recall(incidents.resume(time.monotonic()))
        state = sensor.sample(jobs, self._machine.rising, patient=patient)
        with self._lock:
            now, diagnosed = time.monotonic(), self._jobs.diagnose(state, self._machine.memory_past)
            # The machine comes first, so that a job's trouble can cite its GPU's fault.
            for finding in self._machine.diagnose(state, now):
                if not self._only_followed or self._concerns_us(finding, diagnosed):
                    incidents.record(finding, now)
            self._record(diagnosed, began)
            self._diagnosed = diagnosed
            incidents.expire(now, {each.job.id: each.ending for each in diagnosed}, self._sees)
            self.view = View(
                self._report([each.listed for each in diagnosed if each.listed]),
                stall_after,
                self._jobs.sampled_at,
                [each.job for each in diagnosed],
                all(each.settled for each in diagnosed)
                and not (incidents.awaits_another_watch or self._jobs.expects_jobs),
                driver_starting=state.driver_starting,
                expects_jobs=self._jobs.expects_jobs,
                undecided_machine=self._machine.undecided,
                undecided={each.job.id: each.undecided for each in diagnosed},
                undersampled=frozenset(each.job.id for each in diagnosed if each.undersampled),
                source_seconds=self._jobs.seconds
                | sensor.seconds
                | {"store": incidents.store_seconds},
                trials=self.trials.totals,
            )
            if began - self._charted_at > self.config.watch.interval / 2:
                self._charted_at = began
                self.history.add(self.view.report)

    def _sees(self, incident: Incident, resumed: bool) -> bool:
        """Whether the last tick would have found the incident's condition, if it still held."""
        if not incident.is_about_a_hang and incident.kind is not Kind.STRAGGLER:
            return self._machine.sees(incident)
        if not resumed:
            return True  # a job's diagnosis repeats a finding until the job moves
        own = [
            each
            for each in self._diagnosed
            if each.job.id == incident.job or not incident.pids.isdisjoint(each.job.pids)
        ]
        if not own:  # the job is gone. An incident that names processes is resolved when they end.
            return not incident.pids and not self._machine.state.driver_starting
        return any(incident.kind in each.ruled_out for each in own)

    def _concerns_us(self, finding: Finding, diagnosed: Sequence[Diagnosed]) -> bool:
        """Whether a finding of the machine's rules is about a followed job or a device it uses.

        A command that watches its own job reports nothing else.
        """
        if finding.scope == "node":
            return self._machine.is_on_a_device_of(finding, [each.job for each in diagnosed])
        return any(each.job.id == finding.job and not each.trial for each in diagnosed)

    def _record(self, diagnosed: Sequence[Diagnosed], began: float) -> None:
        trials, incidents = [], self._incidents
        for each in diagnosed:
            findings = [self._machine.explain(f, each.job, self._causes()) for f in each.findings]
            if each.trial:
                trials.append(each._replace(findings=findings))
                continue
            for finding in findings:
                partial = self._only_followed and each.job.spans_hosts and finding.consequence
                record = incidents.share if each.job.shares_store or partial else incidents.record
                record(finding, time.monotonic())
            if each.loss is not None:
                loss = self._machine.explain(each.loss, each.job, incidents.open)
                incidents.record(loss, time.monotonic())
        self.trials.take(trials, began)

    def _causes(self) -> list[Incident]:
        """The faults that may explain a job's failure.

        A link that has come back counts too, as it broke the job's connections for good.
        """
        links = (i for i in self._incidents.past if i.kind is Kind.LINK_FAULT and i.resolved_at)
        since = time.time() - self.config.watch.hold
        return [*self._incidents.open, *(i for i in links if i.updated_at.timestamp() > since)]

    def _report(self, jobs: Sequence[Job]) -> Report:
        machine = self._machine.state
        sources = (machine.source, *self._jobs.sources, *self._incidents.sources)
        incidents = worst_first([*self._incidents.open, *self._incidents.past])
        return Report(
            status=status_of(incidents, sources),
            host=self._host,
            time=wall_time(),
            sources=sources,
            gpus=machine.gpus,
            jobs=tuple(jobs),
            runs=tuple(self.trials.runs.values()),
            incidents=incidents,
            ports=machine.ports,
            host_cpu_percent=machine.usage.cpu_percent,
            host_memory_used_bytes=machine.usage.memory_used_bytes,
            host_memory_total_bytes=machine.usage.memory_total_bytes,
        )


def _failed(view: View, error: Exception) -> View:
    if view.failed:
        return view
    problem = Source("jobs", "failed", f"a reading failed ({type(error).__name__})", REPORT_IT)
    sources = (*view.report.sources, problem)
    report = replace(view.report, sources=sources, status=status_of(view.report.incidents, sources))
    return replace(view, report=report, failed=True, settled=True)
