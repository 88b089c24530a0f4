"""gpuwatch profile."""

import contextlib
import time
from pathlib import Path
from statistics import fmean

from msgspec.structs import asdict, replace

from gpuwatch.cli import output, selection
from gpuwatch.config import Config
from gpuwatch.diagnosis.usage.phases import Timeline, time_profile
from gpuwatch.diagnosis.usage.waste import underuse
from gpuwatch.diagnosis.wording.underuse import underuse_finding
from gpuwatch.engine.loop import Engine
from gpuwatch.engine.usage import gpu_load, gpus_of, workers_of
from gpuwatch.engine.view import View
from gpuwatch.formats import speedscope
from gpuwatch.model.errors import UserError
from gpuwatch.model.incidents import Finding, Incident
from gpuwatch.model.jobs import JobState
from gpuwatch.model.report import Job, status_of, wall_time, worst_first
from gpuwatch.model.samples import Recording, TimeProfile
from gpuwatch.model.text import count, digest, duration
from gpuwatch.present.incidents import brief
from gpuwatch.present.lines import Line
from gpuwatch.present.machine import job_size, step_time
from gpuwatch.present.profiles import profile_lines
from gpuwatch.sensors.jobs.sources import PERMISSION_REMEDY
from gpuwatch.sensors.sampling.profiler import Plan, Profiler

_PLAN = Plan(pause=0.01, share=0.1, kept=60_000)
_TICK = 3.0  # seconds between checks for a hang, while a job with no GPU is profiled
_LAST_ROUND = 3.0  # seconds to wait for the last samples, in case a read is stuck


def show_profile(
    settings: Config, pid: int, seconds: float, path: Path | None, *, as_json: bool
) -> int:
    if selection.served_instead(pid) is not None:
        raise UserError(f"no permission to read pid {pid}. {PERMISSION_REMEDY}")
    if path is not None:
        output.check_writable(path)
    with contextlib.closing(Engine(settings, None, brisk=True)) as engine:
        engine.run(lambda view: not view.expects_jobs)
        selection.focus(engine, pid)
        job = _job_of(engine.view, pid)
        recordings, load = _record(engine, job, seconds)
        view = engine.view
    timelines = list(map(Timeline, recordings))
    if (profile := time_profile(timelines)) is None:
        raise UserError(f"can't sample pid {pid}: it has ended, or runs no Python of 3.10 to 3.14")
    if path is not None:
        output.write_private(path, speedscope.encode(job.name, recordings))
    job = next((each for each in view.jobs if each.id == job.id), job)
    listed = _with_profile(
        next((j for j in view.report.jobs if j.id == job.id), None), job, profile
    )
    incidents = [each for each in view.report.incidents if each.job == job.id and each.counts]
    if not incidents and (found := underuse(timelines, load)):
        incidents.append(_unstored(underuse_finding(found, job, gpus_of(job))))
    if as_json:
        report = replace(view.report, jobs=(listed,), incidents=worst_first(incidents))
        output.show_json(replace(report, status=status_of(incidents, report.sources)))
        return 0
    facts = (job_size(listed), step_time(listed), "" if load is None else f"GPU {load:.0%} busy")
    sampled = f"{count(profile.samples, 'sample')} in {duration(profile.seconds)}"
    lines = [Line(f"{listed.name}  {', '.join(filter(None, (*facts, sampled)))}", "strong")]
    lines += profile_lines(profile)
    output.show([*lines, *(line for each in incidents for line in (Line(), *brief(each)))])
    return 0


def _job_of(view: View, pid: int) -> JobState:
    """The job that the process belongs to. For a launcher, that is the job of its ranks."""
    if not (jobs := [job for job in selection.jobs_of(view, pid) if job.live]):
        raise UserError(f"can't sample pid {pid}: it has ended")
    return min(jobs, key=lambda job: job.solo)


def _record(engine: Engine, job: JobState, seconds: float) -> tuple[list[Recording], float | None]:
    """Samples the job, and reads the mean utilisation of its GPUs.

    Ctrl-C keeps what has been sampled.
    """
    ranks = [(target, rank) for rank in workers_of(job) if (target := engine.target(rank.pid))]
    profiler, progress = Profiler(ranks, _PLAN), output.Progress()
    loads: list[float | None] = []
    end = time.monotonic() + seconds
    progress.update("sampling", f"sampling {job.name} for {duration(seconds)}")

    def is_over(view: View) -> bool:
        loads.extend(gpu_load(each) for each in view.jobs if each.id == job.id)
        left = end - time.monotonic()
        # The engine keeps ticking, to read the job's GPUs and to notice if the job hangs.
        pause = 1.0 if gpus_of(job) else _TICK
        return profiler.finished.wait(min(max(0.0, left), pause)) or left <= pause

    with contextlib.suppress(KeyboardInterrupt):
        engine.run(is_over, pause=0, patient=False)
    profiler.stop()
    profiler.finished.wait(_LAST_ROUND)
    progress.clear()
    known = [load for load in loads if load is not None]
    return profiler.recordings(), fmean(known) if known else None


def _with_profile(listed: Job | None, job: JobState, profile: TimeProfile) -> Job:
    listed = listed or Job(job.id, job.name, job.command, job.user, job.world_size, "ended", ())
    steps = listed.step_seconds if len(listed.ranks) > 1 and not job.solo else None
    return replace(
        listed,
        step_seconds=steps or profile.step_seconds,
        time_shares=profile.shares,
        profile=profile,
    )


def _unstored(finding: Finding) -> Incident:
    now = wall_time()
    return Incident(**asdict(finding), id=digest(finding.key), opened_at=now, updated_at=now)
