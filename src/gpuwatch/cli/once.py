"""gpuwatch --once."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuwatch import config
from gpuwatch.cli import output
from gpuwatch.model.errors import UserError
from gpuwatch.model.hangs import PATIENCE, HangSettings
from gpuwatch.model.progress import Measures
from gpuwatch.model.report import EXIT_CODES, Report, Source, status_of
from gpuwatch.model.text import count
from gpuwatch.present import machine
from gpuwatch.present.incidents import brief
from gpuwatch.present.lines import Line
from gpuwatch.sensors.gpus.nvidia import NvidiaSensor
from gpuwatch.service.client import ask
from gpuwatch.service.protocol import Request

if TYPE_CHECKING:
    from gpuwatch.engine.loop import Engine
    from gpuwatch.engine.view import View

_LOOK_EVERY = 0.5
_JOB_SOURCES = ("jobs", "recorder")
_TOO_SLOW = Source(
    "jobs",
    "timeout",
    "a job waits, and could not be sampled often enough to tell why",
    "Raise --stall-after.",
)


def check_once(
    settings: config.Config,
    *,
    as_json: bool,
    pid: int | None,
    scope: str | None,
    textfile: Path | None,
) -> int:
    check = _Check(as_json, scope)
    if textfile is not None and not os.access(textfile.parent, os.W_OK):
        raise UserError(f"can't write {textfile}: its folder is missing or not writable")
    if pid is None:
        served = ask(config.socket_paths(), Request("measures"), Measures)
    else:
        from gpuwatch.cli.selection import served_instead

        served = served_instead(pid)
    if served is not None:
        _write_metrics(textfile, served)
        _note_unused(settings.watch.for_hangs, served.rules)
        return check.finish(served.report, origin=", says the daemon")
    nvidia = NvidiaSensor(settings.for_machine)
    nvidia.ask()  # the driver is read while the engine is imported
    from gpuwatch.engine.loop import Engine

    with contextlib.closing(
        Engine(settings, config.state_directory(), brisk=True, nvidia=nvidia)
    ) as engine:
        view = check.cycle(engine, pid)
        _write_metrics(textfile, view.measures(view.report))
        return check.finish(view.report)


def _note_unused(own: HangSettings, daemons: HangSettings | None) -> None:
    for name, ours, default, theirs in zip(
        own._fields, own, HangSettings(), daemons or own, strict=True
    ):
        if ours not in (default, theirs):
            shown = f"{theirs:g} s" if isinstance(theirs, float) else json.dumps(theirs)
            output.say(
                f"the daemon answers by its own watch.{name} ({shown}), so yours has no effect. "
                "--pid takes a look of its own."
            )


def _write_metrics(textfile: Path | None, measures: Measures) -> None:
    """Writes the metrics file, if one was asked for.

    The file is renamed into place, so the exporter never collects half of it, and every user may
    read it.
    """
    if textfile is not None:
        from gpuwatch.service.metrics import render

        draft = textfile.parent / f".{textfile.name}.{os.getpid()}"
        try:
            draft.write_bytes(render(measures))
            draft.chmod(0o644)
            draft.replace(textfile)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise UserError(f"can't write {textfile}: {error.strerror}") from None


class _Check:
    def __init__(self, as_json: bool, scope: str | None) -> None:
        self._as_json, self._scope = as_json, scope
        self._jobs: set[str] | None = None  # with --pid, the only jobs of interest
        self._gave_up = False
        self._shown: set[object] = set()
        self._progress = output.Progress()

    def cycle(self, engine: "Engine", pid: int | None) -> "View":
        from gpuwatch.cli import selection

        began = time.monotonic()
        engine.run(self._has_the_driver, pause=_LOOK_EVERY)
        schedule = None
        if pid is not None:
            selection.focus(engine, pid)
        elif engine.config.stress.enabled and self._scope != "job":
            from gpuwatch.stress.schedule import Schedule

            schedule = Schedule(engine.trials, engine.config, repeat=False)
            schedule.start()
        # When each undecided wait or fault was first seen.
        watched: dict[object, float] | None = None

        def decided(view: "View") -> bool:
            nonlocal watched
            if pid is not None:
                self._jobs = {job.id for job in selection.jobs_of(view, pid)}
            stressing = schedule is not None and schedule.running
            tokens = set() if self._scope == "node" else view.undecided_waits(self._jobs)
            tokens |= view.undecided_machine if pid is None else set()
            now, known = (
                time.monotonic(),
                dict.fromkeys(tokens, began) if watched is None else watched,
            )
            # A wait that begins during the stress round is watched for its full time too, but the
            # deadline is extended only once.
            watched = {t: known.get(t, now) for t in tokens if stressing or t in known}
            due = max(watched.values(), default=0.0) + view.stall_after + 2 * _LOOK_EVERY
            later = any(self._jobs is None or job in self._jobs for job in view.not_yet_due())
            self._report_progress(view.report, waiting=bool(watched))
            if watched and now > due + 2 * PATIENCE * view.stall_after and not stressing:
                self._gave_up = bool(view.undersampled)
                later &= not self._gave_up
            return view.failed or (not stressing and (not watched or (now > due and not later)))

        try:
            # The ticks that wait for stacks can still find a wait that needs more time.
            while not (decided(engine.view) and decided(engine.settle())):
                engine.run(decided, pause=_LOOK_EVERY, patient=False)
        finally:
            if schedule is not None:
                schedule.stop()
            self._progress.clear()
        return engine.view

    def _has_the_driver(self, view: "View") -> bool:
        if not view.driver_starting or self._scope == "job":
            return not view.expects_jobs or self._scope == "node" or view.failed
        self._progress.update(
            "driver", "waiting for the GPU driver, which starts slowly without persistence mode"
        )
        return view.failed

    def _narrowed(self, report: Report) -> Report:
        incidents = tuple(
            incident
            for incident in report.incidents
            if incident.resolved_at is None and self._scope in (None, incident.scope)
            if self._jobs is None or incident.job in self._jobs
        )
        if self._gave_up:
            report = replace(report, sources=(*report.sources, _TOO_SLOW))
        about_jobs = self._scope == "job" or self._jobs is not None
        sources = [
            s
            for s in report.sources
            if self._scope is None or (s.name in _JOB_SOURCES) == about_jobs
        ]
        jobs = tuple(job for job in report.jobs if self._jobs is None or job.id in self._jobs)
        return replace(report, incidents=incidents, jobs=jobs, status=status_of(incidents, sources))

    def _report_progress(self, report: Report, *, waiting: bool) -> None:
        self._show_findings(self._narrowed(report), err=self._as_json)
        if run := next((run for run in report.runs if run.running), None):
            self._progress.update(
                run.workload, f"{run.workload} on {run.device}: {machine.run_status(run)}"
            )
        elif waiting:
            self._progress.update("waiting", "saw a wait or a symptom; watching whether it lasts")

    def _show_findings(self, report: Report, *, err: bool) -> None:
        for incident in report.incidents:
            if (mark := (incident.id, incident.kind, len(incident.culprits))) not in self._shown:
                self._shown.add(mark)
                self._progress.clear()
                more = Line(f"Details: gpuwatch incidents {incident.id}", "faint", indent=2)
                output.show([*brief(incident, frames=True), more, Line()], err=err)

    def finish(self, report: Report, origin: str = "") -> int:
        report = self._narrowed(report)
        if self._as_json:
            output.show_json(report)
            return EXIT_CODES[report.status]
        self._show_findings(report, err=False)
        totals = ((report.gpus, "GPU"), (report.jobs, "job"), (report.incidents, "open incident"))
        counts = ", ".join(count(len(items), noun) for items, noun in totals)
        output.show(
            [
                *machine.gpu_lines(report.gpus),
                *machine.process_lines(report.gpus),
                *machine.job_lines(report.jobs),
                *[Line("Stress tests of this machine:", "faint")] * bool(report.runs),
                *machine.run_lines(report.runs),
                *machine.source_lines(report.sources),
                Line(f"{report.status.upper()}  {report.host}: {counts}{origin}", report.status),
            ]
        )
        return EXIT_CODES[report.status]
