"""The stress runner's interface to the engine.

A trial's finding is handed to the runner, and is not recorded as an incident directly.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import asdict, replace

from gpuwatch.capture.supervision import Supervision
from gpuwatch.engine.diagnosed import Diagnosed
from gpuwatch.engine.jobs import JobWatch
from gpuwatch.engine.machine import MachineWatch
from gpuwatch.incidents.tracker import IncidentTracker
from gpuwatch.model.incidents import Finding
from gpuwatch.model.machine import MachineState
from gpuwatch.model.runs import Run
from gpuwatch.sensors.jobs.tracker import Followed

# The most seconds to wait for the verdict on a trial that has ended, and the pause between checks.
SETTLE_DEADLINE, SETTLE_PAUSE = 25.0, 0.1


class Trials:
    def __init__(
        self,
        jobs: JobWatch,
        machine: MachineWatch,
        incidents: IncidentTracker,
        lock: threading.Condition,
        wake: Callable[[], None],
    ) -> None:
        self._jobs, self._machine, self._incidents = jobs, machine, incidents
        self._lock, self._wake = lock, wake
        self.note = jobs.note
        self._verdicts: dict[int, Finding] = {}
        self._latest: Sequence[Diagnosed] = ()
        self._latest_began = 0.0
        self.runs: dict[str, Run] = {}
        self.totals: dict[str, dict[str, int]] = {}  # by workload and outcome

    @property
    def machine(self) -> MachineState:
        return self._machine.state

    def take(self, trials: Sequence[Diagnosed], began: float) -> None:
        """Takes the trials' findings from one tick. The loop calls it with the lock held.

        `began` is when that tick began.
        """
        self._latest, self._latest_began = trials, began
        # A trial's root process only repeats the exit status of the rank that failed, so the ranks'
        # findings go first.
        for job, findings, settled, *_ in sorted(trials, key=lambda each: each.job.solo):
            for finding in findings:
                if job.root is not None and (finding.event or settled):
                    self._verdicts.setdefault(job.root, finding)
        self._lock.notify_all()

    def follow(self, pid: int, followed: Followed, supervision: Supervision | None) -> None:
        with self._lock:
            self._jobs.follow(pid, followed, supervision, trial=True)

    def unfollow(self, pid: int) -> None:
        with self._lock:
            self._jobs.unfollow(pid)
            self._verdicts.pop(pid, None)

    def verdict(self, pid: int) -> Finding | None:
        return self._verdicts.get(pid)

    def conclude(
        self, pid: int, called_off: Callable[[], bool], *, overdue: float | None = None
    ) -> Finding | None:
        asked = time.monotonic()
        with self._lock:
            while True:
                own = [each for each in self._latest if each.job.root == pid]
                settled = self._latest_began > asked and all(each.settled for each in own)
                late = time.monotonic() > asked + SETTLE_DEADLINE
                if settled or late or self.verdict(pid) or called_off():
                    break
                if self._latest_began <= asked:
                    self._wake()
                if not self._lock.wait(SETTLE_PAUSE):
                    self._wake()
        if (finding := self.verdict(pid)) is not None or overdue is None or not own:
            return finding
        # These are imported late, so that `--once` is quick on a machine with no jobs.
        from gpuwatch.diagnosis.hangs.standstills import out_of_time
        from gpuwatch.diagnosis.wording.hangs import hang_finding

        job = min((each.job for each in own), key=lambda job: job.solo)
        finding = hang_finding(out_of_time(job, overdue, time.monotonic()))
        return replace(finding, stacks=self._jobs.stacks(job), gpus=self.machine.gpus)

    def record(self, finding: Finding) -> str:
        with self._lock:
            return self._incidents.record(finding, time.monotonic()).id

    def publish(self, run: Run) -> None:
        with self._lock:
            # A run's counts are cumulative, so add only what is new since it was last published.
            before = self.runs.get(run.workload)
            counted = asdict(before.outcomes) if before and before.running else {}
            totals = Counter(self.totals.get(run.workload))
            totals.update(Counter(asdict(run.outcomes)) - Counter(counted))
            self.totals = self.totals | {run.workload: dict(totals)}
            self.runs = self.runs | {run.workload: run}
