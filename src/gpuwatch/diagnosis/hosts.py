"""Diagnoses a job whose ranks were read host by host, at different moments."""

from collections.abc import Hashable, Iterable, Sequence

from msgspec.structs import replace

from gpuwatch.diagnosis.hangs.groups import Groups
from gpuwatch.diagnosis.hangs.sampled import HangHistory, diagnose_hang
from gpuwatch.diagnosis.hangs.staleness import overtaken
from gpuwatch.diagnosis.machine.bearing import likely_cause, uses_adapter
from gpuwatch.diagnosis.wording.machine import caused_by
from gpuwatch.model.hangs import HangSettings, HangVerdict
from gpuwatch.model.incidents import Finding, Incident
from gpuwatch.model.jobs import JobState
from gpuwatch.model.kinds import Kind


def diagnose_hosts(
    job: JobState, moments: Sequence[Hashable], now: float, settings: HangSettings
) -> tuple[HangVerdict | None, set[str]]:
    """Returns the verdict, and the hosts left out of it because the job has since moved on.

    `moments` has one value for each rank. Ranks from the same snapshot have equal values.
    """
    verdict = _diagnose(job, now, settings)
    if verdict is None or verdict.kind is Kind.COLLECTIVE_MISMATCH:
        return verdict, set()
    if not (stale := overtaken(Groups(job), moments)):
        return verdict, set()
    current = tuple(rank for index, rank in enumerate(job.ranks) if index not in stale)
    verdict = _diagnose(replace(job, ranks=current), now, settings)
    return verdict, {job.ranks[index].host for index in stale if verdict}


def _diagnose(job: JobState, now: float, settings: HangSettings) -> HangVerdict | None:
    # The job is judged as if it had already raised an alert, because taking stacks may have woken
    # its ranks.
    verdict = diagnose_hang(job, now, settings, HangHistory(alerting=True))
    if verdict and verdict.kind is Kind.DEADLOCK and len({rank.host for rank in job.ranks}) > 1:
        # The hosts were read at different moments, so short waits may never have overlapped. They
        # count as a deadlock only once they have lasted for `stall_after`.
        return verdict if (verdict.waited or 0) >= settings.stall_after else None
    return verdict


def explained(finding: Finding, job: JobState, others: Iterable[tuple[str, Incident]]) -> Finding:
    """Adds a likely cause to the finding, if one of the hosts' own incidents explains it.

    `others` pairs each incident with its host. The cause can be the death of a rank that is missing
    from the job, or a fault of a node.
    """
    live = {rank.rank for rank in job.live}
    suspects = {culprit.host for culprit in finding.culprits} or {r.host for r in job.ranks}
    used = {gpu.uuid for gpu in finding.gpus}
    faults: list[tuple[Incident, bool | None]] = []
    for host, other in others:
        same_job = other.event and other.user == job.user and other.job_name in (None, job.name)
        if same_job and any(c.rank is not None and c.rank not in live for c in other.culprits):
            return caused_by(finding, other, other.id)
        if other.adapter is not None:
            faults.append((other, uses_adapter(job, other.adapter, host)))
        elif other.scope == "node" and host in suspects:
            faults.append((other, not used or any(gpu.uuid in used for gpu in other.gpus)))
    found = likely_cause(finding, faults)
    return caused_by(finding, found[0], found[0].id, sure=found[1]) if found else finding
