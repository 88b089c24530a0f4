"""The result of repeating one workload on one device."""

from typing import Literal

from msgspec import Struct, field

from gpuwatch.model.secrets import Masked

Outcome = Literal["passed", "failed", "crashed", "hung", "wrong"]


class Outcomes(Struct, frozen=True):
    passed: int = 0
    failed: int = 0
    crashed: int = 0
    hung: int = 0
    wrong: int = 0

    @property
    def failures(self) -> int:
        return self.failed + self.crashed + self.hung + self.wrong

    @property
    def total(self) -> int:
        return self.passed + self.failures


class Rate(Struct, frozen=True):
    """A failure rate with its 95% interval, as fractions."""

    value: float
    low: float
    high: float
    text: str


class FailureGroup(Masked, frozen=True):
    outcome: Outcome
    signature: str
    summary: str
    count: int
    rate: Rate
    seeds: tuple[int, ...]
    replay: str
    incident: str


class Run(Masked, frozen=True):
    workload: str
    device: str
    skipped: str | None = None
    outcomes: Outcomes = Outcomes()
    running: bool = False
    provoked: bool = False
    planned: int | None = None
    seconds: float = 0.0
    failure_rate: Rate | None = None
    failures: tuple[FailureGroup, ...] = ()
    counters: dict[str, int] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
