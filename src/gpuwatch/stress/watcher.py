"""What the runner needs of the engine, which watches trials as it does any job."""

from collections.abc import Callable
from typing import Protocol

from gpuwatch.capture.supervision import Supervision
from gpuwatch.model.incidents import Finding
from gpuwatch.model.jobs import Death
from gpuwatch.model.machine import MachineState
from gpuwatch.model.runs import Run
from gpuwatch.sensors.jobs.tracker import Followed


class Watcher(Protocol):
    @property
    def machine(self) -> MachineState: ...

    def note(self, death: Death) -> None: ...

    def follow(self, pid: int, followed: Followed, supervision: Supervision | None) -> None: ...

    def unfollow(self, pid: int) -> None: ...

    def verdict(self, pid: int) -> Finding | None:
        """What is wrong with a trial, once that is settled and its stacks are taken."""

    def conclude(
        self, pid: int, called_off: Callable[[], bool], *, overdue: float | None = None
    ) -> Finding | None:
        """Waits for the engine to examine a trial once more, and returns any finding.

        If the trial has run out of time, `overdue` is its time limit in seconds.
        """

    def record(self, finding: Finding) -> str:
        """Opens an incident or counts a repeat, and returns its id."""

    def publish(self, run: Run) -> None: ...
