"""Names the pods of a finding's culprits, and says how Kubernetes ended one."""

from collections.abc import Mapping

from msgspec.structs import replace

from gpuwatch.diagnosis.wording.phrases import Words
from gpuwatch.model.incidents import Finding
from gpuwatch.model.jobs import JobState
from gpuwatch.model.messages import gist

OOM_KILLED = Words(
    "ran out of host memory (OOMKilled)",
    "Raise the container's memory limit, or use fewer loader workers and smaller caches.",
)


def evicted(why: str) -> Words:
    return Words(
        f"was evicted: {gist(why)}",
        "Kubernetes ended the pod, and the job did not fail by itself. See its events with "
        "`kubectl describe pod`, and resume from a checkpoint.",
    )


def with_pods(finding: Finding, job: JobState) -> Finding:
    pods = {(each.host, each.pid): each.pod for each in job.processes if each.pod}
    pods |= {(r.host, child): r.pod for r in job.processes if r.pod for child in r.children}
    return named_in(finding, pods) if pods else finding


def named_in(finding: Finding, pods: Mapping[tuple[str, int], str]) -> Finding:
    """Adds pod names to the finding's culprits, rows and summary. `pods` is by host and pid."""
    culprits = tuple(replace(c, pod=pods.get((c.host or "", c.pid or 0))) for c in finding.culprits)
    ranks = tuple(
        row if row.pod else replace(row, pod=pods.get((row.host or "", row.pid or 0)))
        for row in finding.ranks
    )
    own = {culprit.pod for culprit in culprits}
    place = f" (pod {culprits[0].pod})" if len(own) == 1 and None not in own else ""
    summary = finding.summary if place in finding.summary else finding.summary + place
    return replace(finding, summary=summary, culprits=culprits, ranks=ranks)
