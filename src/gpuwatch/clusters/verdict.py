"""One Report from what a job's members have sent, and from what its scheduler knows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import asdict, replace

from gpuwatch.analyze.hosts.merge import merge
from gpuwatch.clusters.cluster import Cluster, Layout
from gpuwatch.config import Config
from gpuwatch.diagnosis.wording.hangs import name_hosts
from gpuwatch.diagnosis.wording.machine import caused_by
from gpuwatch.formats.snapshots.schema import Snapshot
from gpuwatch.model.incidents import Incident
from gpuwatch.model.report import Report, Source, status_of, wall_time, worst_first
from gpuwatch.model.text import digest


def members_of(layout: Layout) -> set[str]:
    return {name for sender in layout.senders for name in sender.covers}


def report_on(
    cluster: Cluster,
    layout: Layout,
    snapshots: Sequence[Snapshot],
    silent: Mapping[str, str],
    settings: Config,
) -> Report:
    """Merges the members' snapshots with what the scheduler knows of the job.

    `silent` maps each member that has sent nothing to the errors that its sender printed.
    """
    report = merge(snapshots, settings)
    sources = list(report.sources)
    for complaint, names in _by_value(silent).items():
        detail = f"no snapshot came from {name_hosts(names)}" + f": {complaint}" * bool(complaint)
        sources.append(Source("jobs", "failed", detail, cluster.remedy(complaint)))
    explained = {culprit.pod for each in layout.failures for culprit in each.culprits}
    absent = {name: why for name, why in layout.absent.items() if name not in explained}
    for why, names in _by_value(absent).items():
        sources.append(Source("jobs", "failed", f"not running ({why}): {name_hosts(names)}"))
    if snapshots and not (report.jobs or sources or layout.failures):
        detail = f"{cluster.title} has no distributed or GPU process running"
        sources.append(Source("jobs", "failed", detail, "If it is starting, try again shortly."))
    incidents = _with_failures(report.incidents, layout)
    status = status_of(incidents, sources)
    return replace(report, sources=tuple(sources), incidents=incidents, status=status)


def _by_value(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    """Groups members by their complaint. Complaints that differ only in the pod's name are one."""
    found = defaultdict(list)
    for name, reason in reasons.items():
        short = name.rpartition("/")[2]
        found[reason.replace(f'"{short}" ', "")].append(name)
    return found


def _with_failures(incidents: Sequence[Incident], layout: Layout) -> tuple[Incident, ...]:
    now = wall_time()
    failures = [
        Incident(**asdict(each), id=digest(each.key), opened_at=now, updated_at=now)
        for each in layout.failures
    ]
    if not failures:
        return tuple(incidents)
    # Drop the job's failures that the hosts reported. They may be the same death that the scheduler
    # knows of, or the errors that it caused in the other pods.
    kept = (each for each in incidents if not (each.event and each.scope == "job"))
    cause = failures[0]
    rest = [
        replace(each, **asdict(caused_by(each, cause, cause.id))) if each.is_about_a_hang else each
        for each in kept
    ]
    return worst_first([*failures, *rest])
