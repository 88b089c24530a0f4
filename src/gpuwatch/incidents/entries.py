"""An open incident as the tracker holds it, and how it ends."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from gpuwatch.model.incidents import Ending, Incident
from gpuwatch.model.report import wall_time
from gpuwatch.system import procfs


@dataclass
class Entry:
    incident: Incident
    seen: float
    # An earlier process left the incident open, and this one has neither found it again nor
    # disproved it.
    resumed: bool = False
    # The incident stays open until this time, as finding its condition again takes that long.
    stands_until: float = -math.inf
    missed: int = 0  # ticks in a row that have not found the condition
    ending: Ending | None = None  # how the incident's job ended, as last seen
    saved: float = -math.inf
    # The incident as it was before its culprits last changed, and the time of that change.
    earlier: tuple[Incident, float] | None = None


def age_of(incident: Incident) -> float:
    return (wall_time() - incident.updated_at).total_seconds()


def have_ended(incident: Incident) -> bool:
    """Whether all the processes of a job's incident are gone.

    A process that is younger than the incident has only reused the pid.
    """

    def runs(pid: int) -> bool:
        try:
            stat = procfs.stat(pid)
        except OSError:
            return False
        return stat.state != "Z" and stat.age > age_of(incident) - 1

    return incident.scope == "job" and bool(incident.pids) and not any(map(runs, incident.pids))


def is_unrepaired(entry: Entry) -> bool:
    return entry.incident.event and entry.incident.awaits_repair


def as_resolved(incident: Incident, ending: str | None) -> Incident:
    moment = wall_time()
    return replace(incident, resolved_at=moment, updated_at=moment, ending=ending)


def ending_of(entry: Entry) -> Ending:
    """How the incident ended.

    A hang ends as its job did, and an event that needs no repair expires.
    """
    incident = entry.incident
    ends_with_job = incident.is_about_a_hang and entry.ending
    if incident.event and not incident.awaits_repair and not ends_with_job:
        return "expired"
    return entry.ending or "recovered"


def has_native_frames(incident: Incident) -> bool:
    return any(f.library for stack in incident.stacks for t in stack.threads for f in t.frames)
