"""One Report from all that was given, with one incident for each cause."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import asdict, replace

from gpuwatch.analyze.dumps import read_jobs
from gpuwatch.analyze.hosts.merge import merge
from gpuwatch.analyze.inputs import STDIN, Rejected, Tell, read_inputs
from gpuwatch.analyze.logs import sort_logs
from gpuwatch.config import Config
from gpuwatch.diagnosis.files import Told, diagnose_files
from gpuwatch.diagnosis.story.outcome import Outcome
from gpuwatch.diagnosis.wording.hangs import hang_finding, note_on
from gpuwatch.diagnosis.wording.outcomes import OUTCOMES
from gpuwatch.formats.logs.base import OpenLog
from gpuwatch.model.hangs import HangVerdict, NoVerdict
from gpuwatch.model.incidents import SEVERITY_ORDER, Finding, Incident
from gpuwatch.model.jobs import JobState
from gpuwatch.model.logs import Log, Suspect
from gpuwatch.model.messages import gist
from gpuwatch.model.report import Job, Report, Source, status_of, wall_time
from gpuwatch.model.text import count, digest, plain
from gpuwatch.system.kubernetes import host_name

_LISTED = 20  # the most unreadable files that are listed
_UNREAD = (Outcome.BLANK, Outcome.WEB_PAGE, Outcome.DUMP)
_STATES = {
    **dict.fromkeys((Outcome.FINISHED, Outcome.CANCELLED, Outcome.SHUT_DOWN), "ended"),
    Outcome.AT_ITS_LAST_STEP: "ended",
    Outcome.GOING: "running",
}


def analyze(paths: Sequence[str], settings: Config, tell: Tell = lambda *_: None) -> Report:
    inputs = read_inputs(paths, tell)
    dumped = [job.state(number) for number, job in enumerate(read_jobs(inputs, tell), 1)]
    tell("Diagnosing", "")
    # An empty file still counts, as the log of a rank that printed nothing.
    silent = [OpenLog(plain(f.path)) for f in inputs.rejected if f.empty and not f.matters]
    logged = sort_logs([*inputs.logs, *silent]) if inputs.logs else []
    findings, outcomes, stories, counts = diagnose_files(logged, dumped)
    sources, jobs = list(map(_dump_source, dumped, outcomes)), map(_listed, dumped, outcomes)
    sources += [_log_source(inputs.logs, quiet=not findings)] if inputs.logs else []
    alone = not (dumped or inputs.reports or inputs.snapshots)
    sources += _doubt_sources(stories, alone=alone)[:_LISTED]
    told: list[Incident] = []
    for name, earlier in inputs.reports:
        told += [earlier] if isinstance(earlier, Incident) else _standing(earlier)
        sources += _report_sources(name, earlier)
    merged = merge(inputs.snapshots, settings) if inputs.snapshots else None
    if merged is not None:
        sources += (
            Source("snapshots", "ok", count(len(inputs.snapshots), "file")),
            *merged.sources,
        )
    sources += _problems(inputs.rejected, paths, nothing=not sources)
    incidents = [*(merged.incidents if merged else ()), *told, *_incidents(findings, counts)]
    incidents.sort(key=lambda i: (i.resolved_at is not None, SEVERITY_ORDER[i.severity]))
    status = status_of(incidents, sources)
    unread = any(s.blind and s.name in ("file", "dumps", "logs", "report") for s in sources)
    return Report(
        status="unknown" if status == "ok" and unread else status,
        host=host_name(),
        time=wall_time(),
        sources=tuple(sources),
        gpus=merged.gpus if merged else (),
        jobs=(*(merged.jobs if merged else ()), *jobs, *map(_logged_job, stories)),
        incidents=tuple(incidents),
    )


def _doubt_sources(stories: Sequence[Told], *, alone: bool) -> list[Source]:
    """A failed Source for each unexplained error or unusable log, so that the status is not OK.

    A file that shows nothing counts only if no other file shows anything.
    """
    blank = alone and all(each.outcome is Outcome.BLANK and not each.finding for each in stories)
    details: list[str] = []
    for each in stories:
        details += map(_doubt, each.doubts)
        unread = each.outcome in _UNREAD and (blank or each.outcome is not Outcome.BLANK)
        if unread and not each.finding and not each.doubts:
            details.append(f"{each.job.logs[0].name}: {OUTCOMES[each.outcome]}")
    return [Source("logs", "failed", plain(detail)) for detail in details]


def _doubt(line: Suspect) -> str:
    return f"no rule explains {line.file}:{line.line}: {gist(line.text, 300)}"


def _logged_job(told: Told) -> Job:
    files = tuple(log.name for log in told.job.logs)
    state, outcome = _STATES.get(told.outcome, "unknown"), f"{told.name}: {OUTCOMES[told.outcome]}"
    if told.finding is not None:
        state, outcome = "failed", told.finding.summary
    elif told.doubts:
        worst = max(told.doubts, key=lambda each: each.gravity)
        state, outcome = (
            "unknown",
            f"{told.name}: line {worst.line} is unexplained: {gist(worst.text)}",
        )
    return Job(
        *(digest(files[0]), told.name, "", None, told.world_size, state, ()),
        files=files,
        outcome=outcome,
        progress=told.progress,
        incident=digest(told.finding.key) if told.finding else None,
        earlier_runs=tuple(told.earlier_runs),
    )


def _standing(report: Report) -> Sequence[Incident]:
    """The incidents of a saved Report, with unacknowledged events reopened.

    A death still counts as a failure, although its incident was resolved when the job ended.
    """
    return [
        replace(incident, resolved_at=None)
        if incident.event and not incident.acknowledged_at
        else incident
        for incident in report.incidents
    ]


def _report_sources(name: str, earlier: Report | Incident) -> list[Source]:
    if isinstance(earlier, Incident):
        return [Source("report", "ok", f"{name}, 1 incident")]
    sources = [Source("report", "ok", f"{name}, {count(len(earlier.incidents), 'incident')}")]
    if earlier.status == "unknown":
        blind = (source.detail or source.name for source in earlier.sources if source.blind)
        sources.append(Source("report", "failed", plain(f"{name} is unknown: {'; '.join(blind)}")))
    return sources


def _dump_source(job: JobState, outcome: HangVerdict | NoVerdict) -> Source:
    size, dumped = job.world_size or len(job.ranks), len(job.ranks)
    detail = f"{job.name}, {count(size, 'rank') if size == dumped else f'{dumped} of {size} ranks'}"
    if not isinstance(outcome, NoVerdict):
        return Source("dumps", "ok", detail)
    remedy = (
        "Analyze the job's log too, or watch it with `gpuwatch run`." if outcome.blind else None
    )
    return Source(
        "dumps", "failed" if outcome.blind else "ok", f"{detail}: {note_on(outcome)}", remedy
    )


def _listed(job: JobState, outcome: HangVerdict | NoVerdict) -> Job:
    if isinstance(outcome, HangVerdict):
        state, rows = (
            "mismatched" if outcome.spoils_results else "hung",
            hang_finding(outcome).ranks,
        )
    else:
        state, rows = "unknown" if outcome.blind else "running", ()
    return Job(job.id, job.name, "", None, job.world_size, state, rows)


def _incidents(findings: Sequence[Finding], counts: Mapping[str, int]) -> Iterator[Incident]:
    time = wall_time()
    for finding in findings:
        fields = asdict(finding)
        fields["likely_cause"] = finding.likely_cause and digest(finding.likely_cause)
        fields["count"] = counts.get(finding.key, 1)
        yield Incident(**fields, id=digest(finding.key), opened_at=time, updated_at=time)


def _log_source(logs: Sequence[Log], *, quiet: bool) -> Source:
    lines = sum(log.lines for log in logs)
    detail = (
        f"{logs[0].name if len(logs) == 1 else count(len(logs), 'file')}, {count(lines, 'line')}"
    )
    if any(log.overflowed for log in logs):
        detail += "; of very many different failures, only the first and last were kept"
    if quiet:
        detail += "; a log can't show a hang before its timeout"
    return Source("logs", "ok", detail)


def _problems(rejected: Sequence[Rejected], paths: Sequence[str], *, nothing: bool) -> list[Source]:
    bad = [file for file in rejected if file.matters or (nothing and file.path in (*paths, STDIN))]
    sources = [
        Source("file", "denied" if file.denied else "failed", plain(f"{file.path}: {file.reason}"))
        for file in bad[:_LISTED]
    ]
    if len(bad) > _LISTED:
        sources.append(Source("file", "failed", f"{len(bad) - _LISTED} more files can't be read"))
    if nothing and not bad:
        example = f" ({rejected[0].path}: {rejected[0].reason})" if rejected else ""
        detail = f"{', '.join(paths[:3])}: no recorder dump, log or snapshot is there{example}"
        sources.append(Source("file", "failed", plain(detail)))
    return sources
