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
    resumed: bool = False  # left open by an earlier process, and neither found again nor disproved
    stands_until: float = -math.inf  # before then, it has not had the time to be found again
    missed: int = 0  # ticks in a row that have not found it
    ending: Ending | None = None  # of its job, as last seen
    saved: float = -math.inf
    # The account of its culprits before the present one, and when that was replaced.
    earlier: tuple[Incident, float] | None = None


def age_of(incident: Incident) -> float:
    return (wall_time() - incident.updated_at).total_seconds()


def have_ended(incident: Incident) -> bool:
    """Whether the processes of a job's incident are all gone. A younger one has a reused pid."""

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
    """A hang is as its job ended. Any other event that needed no repair has simply become old."""
    incident = entry.incident
    ends_with_job = incident.is_about_a_hang and entry.ending
    if incident.event and not incident.awaits_repair and not ends_with_job:
        return "expired"
    return entry.ending or "recovered"


def has_native_frames(incident: Incident) -> bool:
    return any(f.library for stack in incident.stacks for t in stack.threads for f in t.frames)
