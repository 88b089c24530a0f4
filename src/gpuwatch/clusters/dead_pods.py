"""Why a job's pods have ended, from their status and the last output of their containers."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gpuwatch.diagnosis.files import LoggedJob, diagnose_files
from gpuwatch.diagnosis.wording import pods as words
from gpuwatch.formats.logs.reader import read_text
from gpuwatch.model.deaths import request_behind
from gpuwatch.model.incidents import Culprit, Finding
from gpuwatch.model.kinds import Kind
from gpuwatch.model.pods import Pod, PodEnd
from gpuwatch.model.report import wall_time
from gpuwatch.model.secrets import without_secrets

_MOST_LOGS, _STDERR = 32, 8000  # the most pods examined, and the characters of a log kept


def failures_of(
    pods: Sequence[Pod], log_of: Callable[[Pod, PodEnd], str], recent: float
) -> list[Finding]:
    """Findings that say why the pods failed.

    If a pod was evicted or OOM-killed, only such pods are reported, as the errors of the others
    merely follow from that.
    """
    failed = [(pod, end) for pod in pods for end in pod.ends if _is_a_failure(end, recent)]
    failed.sort(key=lambda each: each[1].terminated.finished_at or wall_time())
    short = [(pod, end) for pod, end in failed if end.terminated.reason == "OOMKilled"]
    ended = [_finding(p, Kind.KILLED, *words.evicted(why)) for p in pods if (why := p.eviction)]
    ended += (_out_of_memory(pod, end) for pod, end in short)
    if ended or not failed:
        return ended[:_MOST_LOGS]
    texts = {pod.name: log_of(pod, end) for pod, end in failed[:_MOST_LOGS]}
    logs = [read_text(text, name) for name, text in texts.items()]
    first, end = failed[0]
    # A job's pods are named after it, with an index or a random ending.
    job = LoggedJob(logs, first.metadata.name.rpartition("-")[0] or first.metadata.name)
    if found := diagnose_files([job]).findings:
        return [_placed(finding, texts) for finding in found]
    code = end.terminated.exit_code
    said = f"exited with status {code}, and its log does not say why"
    unexplained = _finding(first, Kind.EXCEPTION, said, "See `kubectl describe pod`.")
    return [] if request_behind(code) else [replace(unexplained, exit_status=code)]


def _is_a_failure(end: PodEnd, recent: float) -> bool:
    at = end.terminated.finished_at
    bygone = end.restarted and at is not None and (wall_time() - at).total_seconds() > recent
    return not bygone and end.terminated.exit_code != 0


def _finding(pod: Pod, kind: Kind, text: str, advice: str) -> Finding:
    ranks = (v.value for each in pod.spec.containers for v in each.env if v.name == "RANK")
    rank = next((int(each) for each in ranks if each.isdecimal()), None)
    return Finding(
        key=f"pod:{pod.name}",
        kind=kind,
        severity="critical",
        summary=f"Pod {pod.name} {text}",
        advice=advice,
        event=True,
        evidence="the pod's status",
        culprits=(Culprit(rank, None, pod.spec.node_name or None, pod=pod.name),),
    )


def _out_of_memory(pod: Pod, end: PodEnd) -> Finding:
    limits = (
        each.limits.get("memory") for each in pod.spec.containers if each.name == end.container
    )
    text, advice = words.OOM_KILLED
    limit = next(limits, None)
    return _finding(
        pod, Kind.HOST_OOM, f"{text}, at its limit of {limit}" if limit else text, advice
    )


def _placed(finding: Finding, texts: dict[str, str]) -> Finding:
    """Names, in the finding, the pod whose log has the evidence, and attaches that log's end.

    A finding without a signature, such as a timeout, is left as it is, because the pod that logged
    it need not be the culprit.
    """
    pod = (finding.evidence or "").rpartition(":")[0]
    if pod not in texts or finding.signature is None:
        return finding
    return replace(
        finding,
        summary=f"{finding.summary} (pod {pod})",
        culprits=(replace(finding.culprits[0], pod=pod), *finding.culprits[1:])
        if finding.culprits
        else (),
        stderr=without_secrets(texts[pod])[-_STDERR:],
    )
