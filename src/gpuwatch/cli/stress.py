"""gpuwatch stress."""

import shutil
import signal
import threading
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gpuwatch import config
from gpuwatch.cli import output
from gpuwatch.engine.workloads import run_workloads
from gpuwatch.model.errors import UserError
from gpuwatch.model.machine import MachineState
from gpuwatch.model.report import EXIT_CODES, Report, status_of
from gpuwatch.present import machine
from gpuwatch.present.incidents import brief
from gpuwatch.present.lines import Line, columns
from gpuwatch.sensors.jobs.commands import short_name
from gpuwatch.stress import catalogue, devices
from gpuwatch.stress.catalogue import Workload
from gpuwatch.stress.junit import junit_xml
from gpuwatch.stress.runner import Options

_DEFAULT_TRIALS = 20


@dataclass
class Arguments:
    names: tuple[str, ...]
    command: tuple[str, ...]
    list_only: bool
    trials: int | None
    seconds: float | None
    timeout: float | None
    device: str | None
    provoke: bool
    seed: int | None
    parallel: int | None
    fail_fast: bool
    junit: Path | None
    as_json: bool


def run_stress(settings: config.Config, arguments: Arguments) -> int:
    if arguments.list_only:
        known = catalogue.available(settings.stress).values()
        output.show(map(Line, columns([(w.name, w.description) for w in known])))
        return 0
    workloads = _workloads(settings, arguments)
    if arguments.junit is not None:
        output.check_writable(arguments.junit)
    options = Options(
        arguments.trials or (None if arguments.seconds else _DEFAULT_TRIALS),
        arguments.timeout or settings.stress.timeout,
        arguments.seconds,
        arguments.provoke,
        arguments.fail_fast,
        arguments.parallel,
    )
    if arguments.seed is not None:
        options.seed = arguments.seed
    report = _run(settings, workloads, arguments, options)
    runs = report.runs
    ran = any(run.outcomes.total for run in runs)
    report = replace(report, status=status_of(report.incidents, ()) if ran else "unknown")
    _show(report, arguments.as_json)
    if arguments.junit is not None:
        output.write_private(arguments.junit, junit_xml(runs))
    return EXIT_CODES[report.status]


def _workloads(settings: config.Config, arguments: Arguments) -> list[Workload]:
    names, command = arguments.names, arguments.command
    chosen = catalogue.select(
        names or (() if command else settings.stress.workloads), settings.stress
    )
    if command and shutil.which(command[0]) is None:
        raise UserError(f"{command[0]}: command not found")
    chosen += [Workload(short_name(command), "", command)] if command else []
    if arguments.provoke and all(workload.command for workload in chosen):
        raise UserError("--provoke is for the built-in workloads; a command has no buggy form")
    return chosen


def _run(
    settings: config.Config, workloads: list[Workload], arguments: Arguments, options: Options
) -> Report:
    stop, progress = threading.Event(), output.Progress()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())  # the trials so far are still reported

    def choose(state: MachineState) -> devices.Devices:
        if arguments.device is not None:
            return devices.chosen(arguments.device, state.gpus)
        if arguments.command and not arguments.names:
            return devices.Devices()  # a user's command picks its own devices
        found = devices.idle(state, settings.stress.exclusive_gpus)
        advice = found.unavailable and f"{found.unavailable}; choose with --device"
        return found._replace(unavailable=advice)

    def show(report: Report) -> None:
        if run := next((run for run in report.runs if run.running), None):
            tenth = 10 * run.outcomes.total // (run.planned or 1000)
            text = f"{run.workload} on {run.device}: {machine.run_status(run)}"
            progress.update((run.workload, tenth), text)

    try:
        return run_workloads(
            settings, config.state_directory(), workloads, choose, options, stop, show
        )
    finally:
        progress.clear()


def _show(report: Report, as_json: bool) -> None:
    if as_json:
        output.show_json(report)
        return
    for incident in report.incidents:
        output.show([*brief(incident, frames=True), Line()])
    for run in report.runs:
        output.show(machine.run_detail(run))
