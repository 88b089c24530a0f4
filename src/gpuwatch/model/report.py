"""The Report: what every --json prints and what the daemon serves."""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from msgspec import Struct

from gpuwatch.model.frames import Phase
from gpuwatch.model.gpus import Gpu
from gpuwatch.model.incidents import SEVERITY_ORDER, Incident, RankRow
from gpuwatch.model.links import Port
from gpuwatch.model.pace import Pace
from gpuwatch.model.runs import Run
from gpuwatch.model.samples import TimeProfile
from gpuwatch.model.secrets import Masked
from gpuwatch.model.stacks import ProcessStack

Status = Literal["ok", "warning", "critical", "unknown"]
SourceState = Literal["ok", "absent", "denied", "failed", "timeout"]
_ESSENTIAL = ("gpus", "jobs", "recorder", "incidents")  # the other sources only add detail
EXIT_CODES: dict[Status, int] = {"ok": 0, "warning": 1, "critical": 2, "unknown": 3}


class Source(Masked, frozen=True):
    name: str
    state: SourceState
    detail: str | None = None
    remedy: str | None = None

    @property
    def blind(self) -> bool:
        return self.state not in ("ok", "absent")


class Trail(Struct, frozen=True):
    """The recent collectives of one process group, for the ranks that agree on them."""

    pids: tuple[int, ...]
    group: str
    first_seq: int
    calls: tuple[str | None, ...]  # such as "all_reduce 8 x float32"; None if it was not read
    pending: tuple[int, ...] = ()  # the sequence numbers of the calls that have not finished


class Job(Masked, frozen=True):
    id: str
    name: str
    command: str
    user: str | None
    world_size: int | None
    state: str
    ranks: tuple[RankRow, ...]
    collectives_per_second: float | None = None
    seconds_since_progress: float | None = None
    recent: tuple[Trail, ...] = ()
    step_seconds: float | None = None
    pace: Pace = Pace()
    muted: bool = False
    stuck: bool = False  # it is hung, and neither work nor another host is likely to explain that
    # This and `profile` are set once the job's stacks have been sampled.
    time_shares: dict[Phase, float] | None = None
    profile: TimeProfile | None = None
    # The remaining fields are for a job that is known from its logs.
    files: tuple[str, ...] = ()
    outcome: str | None = None  # how its last run ended, and why
    progress: str | None = None  # the step and the time that the job had reached
    incident: str | None = None  # the id of its first incident
    earlier_runs: tuple[str, ...] = ()  # how each earlier run ended


class Report(Struct, frozen=True, kw_only=True):
    schema: int = 1
    status: Status
    host: str
    time: datetime
    sources: tuple[Source, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    jobs: tuple[Job, ...] = ()
    runs: tuple[Run, ...] = ()
    incidents: tuple[Incident, ...] = ()
    stacks: tuple[ProcessStack, ...] = ()
    ports: tuple[Port, ...] = ()
    host_cpu_percent: float | None = None
    host_memory_used_bytes: int | None = None
    host_memory_total_bytes: int | None = None


def wall_time() -> datetime:
    return datetime.now().astimezone()


def status_of(incidents: Iterable[Incident], sources: Iterable[Source]) -> Status:
    severities = {i.severity for i in incidents if i.counts}
    if "critical" in severities:
        return "critical"
    if "warning" in severities:
        return "warning"
    return "unknown" if any(s.blind and s.name in _ESSENTIAL for s in sources) else "ok"


def worst_first(incidents: Iterable[Incident]) -> tuple[Incident, ...]:
    """Sorts incidents so that the likeliest cause comes first.

    An open incident that another names as its cause leads. The other open ones follow by severity
    and then by age, then those that were acknowledged, and last the resolved ones, newest first.
    """

    incidents = list(incidents)
    causes = {incident.likely_cause for incident in incidents if incident.resolved_at is None}

    def order(incident: Incident) -> tuple[int, int, float]:
        opened = incident.opened_at.timestamp()
        if incident.resolved_at is not None:
            return 2, 0, -opened
        if incident.acknowledged_at is not None:
            return 1, len(SEVERITY_ORDER), opened
        return incident.id not in causes, SEVERITY_ORDER[incident.severity], opened

    return tuple(sorted(incidents, key=order))
