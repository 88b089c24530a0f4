"""gpuwatch analyze."""

import gc
import sys
import time

from gpuwatch.analyze.report import analyze
from gpuwatch.cli import output
from gpuwatch.config import Config
from gpuwatch.model.report import EXIT_CODES, Report
from gpuwatch.model.text import count
from gpuwatch.present.incidents import brief
from gpuwatch.present.lines import Line
from gpuwatch.present.logged_jobs import story_lines, table_lines

_QUIET_FOR = 1.0  # seconds before progress is shown. Most runs end sooner.
_REDRAW, _REPEAT = 0.1, 10.0  # seconds between updates, on a terminal and elsewhere
# How many incidents are shown, and how many of those with their frames.
_SHOWN, _WITH_FRAMES = 12, 3
_TOLD_IN_FULL = 2  # with more jobs than this, each gets only its line in the table


def run_analyze(settings: Config, paths: tuple[str, ...], *, as_json: bool) -> int:
    if "-" in paths and sys.stdin is not None and sys.stdin.isatty():
        output.say("reading standard input; end it with Ctrl-D")
    progress = _Progress()
    gc.freeze()  # otherwise garbage collection in the forked workers would copy every page it scans
    try:
        report = analyze(paths, settings, progress.tell)
    finally:
        progress.clear()
    if as_json:
        output.show_json(report)
    else:
        output.show(_lines(report))
    for source in report.sources:
        if source.name == "file":
            output.say(f"can't use {source.detail}")
    return EXIT_CODES[report.status]


class _Progress(output.Progress):
    def __init__(self) -> None:
        super().__init__()
        self._began = time.monotonic()
        self._due = self._began + _QUIET_FOR

    def tell(self, stage: str, extent: str) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _REDRAW
            self.update((stage, (now - self._began) // _REPEAT), f"{stage} {extent}".rstrip())


def _lines(report: Report) -> list[Line]:
    logged = [job for job in report.jobs if job.files]
    tabled = len(logged) > _TOLD_IN_FULL
    incidents = [i for i in report.incidents if not (tabled and i.event and i.scope == "job")]
    lines = []
    for number, incident in enumerate(incidents[:_SHOWN]):
        lines += brief(incident, frames=number < _WITH_FRAMES and incident.test is None)
        if incident.evidence:
            progress = f"; the job was last seen at {incident.progress}" * bool(incident.progress)
            lines.append(Line(f"From {incident.evidence}{progress}", "faint", indent=2, wrap=True))
        lines.append(Line())
    if (more := len(incidents) - _SHOWN) > 0:
        lines += [Line(f"{count(more, 'more incident')}: see --json", "faint"), Line()]
    for source in report.sources:
        if source.blind and source.name != "file" and not (tabled and source.name == "logs"):
            text = f"UNKNOWN  {source.name}: {source.detail}"
            lines.append(
                Line(text + f". {source.remedy}" * bool(source.remedy), "unknown", wrap=True)
            )
    if report.status == "ok":
        lines.append(Line("OK  no failure found", "ok"))
    if len(logged) > 1:
        lines += table_lines(logged, {each.id: each.severity for each in report.incidents})
    elif logged:
        lines += story_lines(logged[0])
    read = (source for source in report.sources if source.state == "ok")
    return lines + [Line(f"Read {s.name}: {s.detail}", "faint", wrap=True) for s in read]
