"""The jobs that were read from logs, as text.

Each job gets a line. If there are many, the jobs that ended in the same way share one.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpuwatch.model.report import Job
from gpuwatch.model.text import count
from gpuwatch.present.lines import Line, Tone

_ROWS = 16  # so that the table and the lines around it fit a screen of 24
_ORDER = ("failed", "unknown", "running", "ended")
_TONES: dict[str, Tone] = {"failed": "critical", "unknown": "unknown"}


def story_lines(job: Job) -> list[Line]:
    """What no incident says of a single job: its outcome if it did not fail, and earlier runs."""
    lines = []
    if job.state in ("running", "ended"):
        lines.append(Line(f"{job.outcome}{_after(job)}", indent=2, wrap=True))
    if job.earlier_runs:
        lines.append(Line("Earlier runs in this log, which are not judged:", "faint", indent=2))
        lines += (Line(run, "faint", indent=4, cut=True) for run in job.earlier_runs)
    return lines


def table_lines(jobs: Sequence[Job], severities: Mapping[str, Tone]) -> list[Line]:
    """A table of how the jobs ended. `severities` maps an incident's id to its severity."""
    alike: dict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        ending = (job.outcome or "").rpartition(": ")[2] if job.state != "unknown" else ""
        alike[job.id if len(jobs) <= _ROWS else job.incident or ending].append(job)
    groups = sorted(alike.values(), key=lambda own: (_ORDER.index(own[0].state), -len(own)))
    failures = [own for own in groups if own[0].state == "failed"]
    others = groups[len(failures) :]
    shown = failures[: max(1, _ROWS - len(others))]

    def row(own: Sequence[Job]) -> Line:
        first = own[0]
        state = "no error" if first.state == "running" else first.state
        tone = severities.get(first.incident or "", _TONES.get(first.state, "normal"))
        if len(jobs) <= _ROWS:
            return Line(f"{state:8} {first.outcome}{_after(first)}", tone, cut=True)
        example = "such as " * (len(own) > 1)
        return Line(f"{len(own):5} {state:8} {example}{first.outcome}", tone, cut=True)

    lines = list(map(row, shown))
    if rest := failures[len(shown) :]:
        text = f"{sum(map(len, rest)):5} {'failed':8} in {count(len(rest), 'other way')}"
        lines.append(Line(text, "critical"))
    hint = f"{count(len(jobs), 'job')}. Name one's log for its whole verdict, or add --json."
    return [*lines, *map(row, others), Line(hint, "faint")]


def _after(job: Job) -> str:
    return f" (last seen at {job.progress})" if job.progress else ""
