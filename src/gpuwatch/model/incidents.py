"""Findings, which diagnosis makes afresh each tick, and incidents, which outlive them."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from gpuwatch.model.gpus import Gpu
from gpuwatch.model.kinds import Kind
from gpuwatch.model.memory import TorchMemory
from gpuwatch.model.secrets import Masked
from gpuwatch.model.stacks import Frame, ProcessStack

Severity = Literal["info", "warning", "critical"]
Scope = Literal["job", "node"]
Ending = Literal["recovered", "killed", "failed", "ended", "acknowledged", "expired"]
SEVERITY_ORDER: dict[str, int] = {"critical": 0, "warning": 1, "info": 2}


def hang_key(job: str) -> str:
    """The key of a job's hang findings.

    All of a job's hangs share it, so that the job has one such incident at a time.
    """
    return f"hang:{job}"


class BlockedOn(Masked, frozen=True):
    kind: str
    target: str | None
    holder: str | None


class Culprit(Masked, frozen=True):
    rank: int | None
    pid: int | None
    host: str | None
    frame: Frame | None = None
    blocked_on: BlockedOn | None = None
    pod: str | None = None


# The states of a rank that does no work and is in no collective. A rank that waits for requests has
# the state "idle" instead.
STANDING_STILL = ("sleeping", "blocked", "spinning")


class RankRow(Masked, frozen=True):
    """One rank, as shown side by side with the others."""

    rank: int | None
    pid: int | None
    host: str | None
    state: str
    op: str | None = None
    seq: int | None = None
    group: str | None = None
    size: str | None = None
    frame: Frame | None = None
    waits_for: tuple[int, ...] = ()
    done: bool = False  # `op` is the rank's last finished call, and not a call that it is in
    note: str | None = None
    # What torch's allocator holds: the totals over all devices, and then `memory` for each device.
    # These are filled in only in a Report's list of jobs.
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    peak_allocated_bytes: int | None = None
    memory: tuple[TorchMemory, ...] = ()
    pod: str | None = None


class ChainRow(Masked, frozen=True):
    """A thread, task or process that a culprit's wait leads on to."""

    who: str
    does: str
    frame: Frame | None = None


class Finding(Masked, frozen=True, kw_only=True):
    key: str  # findings with one key are one incident
    kind: Kind
    severity: Severity
    summary: str
    advice: str
    scope: Scope = "job"
    event: bool = False  # it happened once, as opposed to a condition that lasts
    # When the event happened, in seconds since boot; it identifies an event that is read twice.
    occurred: float | None = None
    likely_cause: str | None = None  # another incident's id
    job: str | None = None
    job_name: str | None = None
    user: str | None = None
    command: str | None = None
    directory: str | None = None
    # An id for the job, which is the same in every gpuwatch that watches a part of it.
    meeting: str | None = None
    consequence: bool = False  # this failure must have been caused by another rank's failure
    evidence: str | None = None  # what the verdict rests on
    culprits: tuple[Culprit, ...] = ()
    ranks: tuple[RankRow, ...] = ()
    chain: tuple[ChainRow, ...] = ()
    waited_seconds: float | None = None
    timeout_in_seconds: float | None = None
    proved: bool = False  # a hang that can't be work in progress
    could_be_work: bool = False
    warning_in_seconds: float | None = None  # until a wait that may be work becomes a warning
    lost_share: float | None = None
    lasted_seconds: float | None = None  # how long a straggler has been slow
    growth_bytes_per_second: int | None = None
    runs_out_in_seconds: int | None = None
    first_failed_rank: int | None = None  # from a log; it need not be a culprit
    progress: str | None = None  # from a log: the step and the time that the job had come to
    test: str | None = None  # the test that failed
    signal: str | None = None
    exit_status: int | None = None
    fault_address: str | None = None
    kernel: str | None = None  # the GPU kernel in which a CUDA fault happened
    signature: str | None = None
    libraries: dict[str, str] = field(default_factory=dict)
    stderr: str | None = None
    kernel_log: str | None = None
    adapter: str | None = None  # the InfiniBand or RoCE device that has the fault
    only_slows: bool = False  # a fault that stops nothing, or a straggler whose GPU is slow
    nobody_missing: bool = False  # every rank has made the call that hangs
    unseen: bool = False  # the wait may end at a rank on another host, which may be at work
    # The incident never expires, and only a repair or an acknowledgement ends it.
    awaits_repair: bool = False
    window: float = 0.0  # the seconds of readings that it takes to find this condition
    # A link's readings from when it was healthy.
    baseline: dict[str, float] = field(default_factory=dict)
    gpus: tuple[Gpu, ...] = ()
    stacks: tuple[ProcessStack, ...] = ()

    @property
    def headline(self) -> tuple[Kind, Severity, list[tuple[int | None, int | None]]]:
        """The facts whose change is announced to the log and the hooks."""
        culprits = [(c.rank, c.pid) for c in self.culprits if not self.event]
        return self.kind, self.severity, culprits

    @property
    def pids(self) -> set[int]:
        parts: tuple[Culprit | RankRow, ...] = (*self.culprits, *self.ranks)
        return {part.pid for part in parts if part.pid}

    @property
    def is_about_a_hang(self) -> bool:
        return self.key.startswith(hang_key(""))


class Trend(Struct, frozen=True):
    """A reading over the minutes before an incident opened, at even steps."""

    name: str
    unit: str
    seconds: float
    values: tuple[float | None, ...]


class Incident(Finding, frozen=True, kw_only=True):
    id: str
    opened_at: datetime
    updated_at: datetime
    resolved_at: datetime | None = None
    acknowledged_at: datetime | None = None
    count: int = 1
    ending: str | None = None  # an `Ending`, or a value that a later release has added
    before: tuple[Trend, ...] = ()

    @property
    def counts(self) -> bool:
        """Whether it counts towards the status."""
        return self.resolved_at is None and self.acknowledged_at is None


class Selection(Struct, frozen=True, omit_defaults=True):
    """Which incidents to list."""

    since: float | None = None  # seconds since the epoch
    kind: str | None = None
    user: str | None = None
    severity: Severity | None = None  # this severity or a worse one

    def has(self, incident: Incident) -> bool:
        return (
            (incident.resolved_at is None or incident.updated_at.timestamp() >= (self.since or 0))
            and self.kind in (None, incident.kind)
            and self.user in (None, incident.user)
            and SEVERITY_ORDER[incident.severity] <= SEVERITY_ORDER[self.severity or "info"]
        )


EVERYTHING = Selection()
