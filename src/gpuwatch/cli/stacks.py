"""gpuwatch stacks."""

import contextlib

from msgspec.structs import replace

from gpuwatch.cli import output, selection
from gpuwatch.config import Config, socket_paths
from gpuwatch.engine.loop import Engine
from gpuwatch.formats.snapshots.packing import Unpacker
from gpuwatch.formats.snapshots.schema import Snapshot
from gpuwatch.model.errors import UserError
from gpuwatch.model.report import Report, status_of
from gpuwatch.model.stacks import ProcessStack
from gpuwatch.present.incidents import rank_lines
from gpuwatch.present.lines import Line
from gpuwatch.present.stacks import stack_lines
from gpuwatch.service.client import ask
from gpuwatch.service.protocol import Request


def show_stacks(settings: Config, pid: int, *, as_json: bool) -> int:
    served = selection.served_instead(pid)
    report = _from_daemon(served.report, pid) if served else _take(settings, pid, patient=as_json)
    if as_json:
        output.show_json(replace(report, status=status_of(report.incidents, report.sources)))
        return 0
    for job in report.jobs:
        output.show([Line(job.command, "strong"), *rank_lines(job.ranks), Line()])
    output.show(stack_lines(report.stacks, {pid}))
    return 0


def _take(settings: Config, pid: int, *, patient: bool) -> Report:
    with contextlib.closing(Engine(settings, None)) as engine:
        engine.run(lambda _: True, patient=patient)
        selection.focus(engine, pid)
        jobs = selection.jobs_of(engine.view, pid)
        stacks = tuple(stack for job in jobs for stack in engine.stacks(job))
        report = engine.settle(patient=patient).report
    if not any(stack.threads for stack in stacks):
        raise UserError(f"can't read pid {pid}: {stacks[0].note if stacks else 'it has ended'}")
    ids = {job.id for job in jobs}
    return replace(
        report,
        jobs=tuple(job for job in report.jobs if job.id in ids),
        incidents=tuple(incident for incident in report.incidents if incident.job in ids),
        stacks=stacks,
    )


def _from_daemon(report: Report, pid: int) -> Report:
    """Adds to the report the stacks that the daemon already has, which are of quiet ranks.

    The daemon takes no stacks on request.
    """
    stacks: list[ProcessStack] = []
    if snapshot := ask(socket_paths(), Request("snapshot"), Snapshot):
        unpacker, ids = Unpacker(snapshot), {job.id for job in report.jobs}
        ranks = (rank for job in snapshot.jobs if job.id in ids for rank in job.ranks)
        stacks += (stack for rank in ranks for stack in unpacker.stacks(rank))
    if not stacks:
        reason = "the daemon has no stacks of a job that is moving. Use sudo"
        raise UserError(f"no permission to read pid {pid}, and {reason}.")
    output.say("you may not read this job, so these are the stacks that the daemon last took")
    return replace(report, stacks=tuple(stacks))
