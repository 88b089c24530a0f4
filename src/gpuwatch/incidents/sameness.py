"""Whether a finding is about the same thing as a known incident, and whether it adds anything."""

from gpuwatch.model.incidents import SEVERITY_ORDER, Finding, Incident
from gpuwatch.model.kinds import Kind
from gpuwatch.model.report import wall_time

_SAME_EVENT = 5.0  # seconds within which two reports are taken to be of one event
_FRESH_CAUSE = 12.0  # seconds for which an incident can be the cause of a new failure


def is_milder(finding: Finding, other: Finding) -> bool:
    return SEVERITY_ORDER[finding.severity] > SEVERITY_ORDER[other.severity]


def alerts_again(finding: Finding, acknowledged: Incident) -> bool:
    """Whether an acknowledged incident must alert again.

    It must for a new event, and for a condition that is graver or different.
    """
    kind, _, culprits = finding.headline
    known_kind, _, known_culprits = acknowledged.headline
    differs = (kind, culprits) != (known_kind, known_culprits)
    return finding.event or differs or is_milder(acknowledged, finding)


def is_read_again(finding: Finding, incident: Incident) -> bool:
    """Whether the finding is a second reading of the event that the incident already records.

    An Xid comes both from the driver and from the kernel log, which is read again at each start.
    """
    if not finding.event or finding.occurred is None or incident.occurred is None:
        return False
    return finding.occurred < incident.occurred + _SAME_EVENT and not is_milder(incident, finding)


def is_same_hang(finding: Finding, incident: Incident) -> bool:
    """Whether a finding and an incident are the same hang, perhaps found by different watches.

    Two watches can have different names for the job, or each see only a part of it.
    """
    if not (finding.is_about_a_hang and incident.is_about_a_hang) or incident.event:
        return False
    partial = finding.unseen or incident.unseen
    meets = partial and finding.meeting is not None and finding.meeting == incident.meeting
    return meets or not finding.pids.isdisjoint(incident.pids)


def is_same_death(finding: Finding, incident: Incident) -> bool:
    pids = {culprit.pid for culprit in finding.culprits} - {None}
    alike = incident.job == finding.job or any(c.pid in pids for c in incident.culprits)
    # A restarted job has the same rendezvous, so an incident with that rendezvous can be the cause
    # of this failure only if it is recent.
    fresh = (wall_time() - incident.updated_at).total_seconds() < _FRESH_CAUSE
    meets = finding.meeting is not None and finding.meeting == incident.meeting
    alike |= finding.consequence and fresh and meets
    return alike and incident.event and incident.kind is not Kind.GPU_FAULT
